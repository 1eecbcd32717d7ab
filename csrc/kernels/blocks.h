// Finds the blocks that the rows of a batch lie in.
#pragma once

#include <algorithm>
#include <vector>

#include "rows.h"
#include "span.h"

namespace tfs {

// Block b has the rows from starts[b] to starts[b + 1]. Returns the blocks that `rows` lie in, in
// rising order. rows[i] is then row within[i] of the block at position owners[i] of the result.
inline std::vector<int64_t> locate_rows(Span<const int64_t> starts, Span<const int64_t> rows,
                                        Span<int64_t> owners, Span<int64_t> within) {
  require(starts.size > 0 && starts[0] == 0, "starts must begin with 0");
  const auto num_rows = static_cast<size_t>(starts[starts.size - 1]);
  std::vector<int64_t> blocks;
  for (size_t i = 0; i < rows.size; ++i) {
    const auto row = static_cast<int64_t>(place_of(rows[i], num_rows));
    size_t block = 0;
    for (size_t count = starts.size - 1; count > 1; count -= count / 2) {
      block += starts[block + count / 2] <= row ? count / 2 : 0;
    }
    owners[i] = static_cast<int64_t>(block);
    within[i] = static_cast<int64_t>(static_cast<uint64_t>(row) - starts[block]);
    blocks.push_back(owners[i]);
  }
  std::sort(blocks.begin(), blocks.end());
  blocks.erase(std::unique(blocks.begin(), blocks.end()), blocks.end());
  for (int64_t& owner : owners) {
    owner = std::lower_bound(blocks.begin(), blocks.end(), owner) - blocks.begin();
  }
  return blocks;
}

}  // namespace tfs
