// Finds the row groups in a Parquet footer, which is a struct in Thrift's compact protocol.
#pragma once

#include <vector>

#include "span.h"

namespace tfs {

// Returns where the list of row groups starts, where each row group starts, and where the last one
// ends. No length that the footer states is trusted.
std::vector<int64_t> find_row_groups(Span<const uint8_t> footer);

}  // namespace tfs
