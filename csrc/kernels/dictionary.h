// Numbers fixed-width rows by hashing: the path for sparse ids and for strings.
#pragma once

#include <vector>

#include "span.h"

namespace tfs {

// Writes an entry number for each row of `width` bytes, and returns one row for each entry.
// Threads keep their own dictionaries, so equal rows may have several entries; the caller merges
// them when it sorts the entries.
std::vector<int64_t> number_rows(const uint8_t* rows, size_t width, Span<int64_t> entries,
                                 size_t max_threads);

}  // namespace tfs
