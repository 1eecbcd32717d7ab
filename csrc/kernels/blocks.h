// Finds the blocks that the rows of a batch lie in.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "rows.h"
#include "span.h"

namespace tfs {

// Returns the position of the last item that is at most `value`. No branch depends on the data.
inline size_t last_not_above(Span<const int64_t> sorted, int64_t value) {
  size_t position = 0;
  for (size_t count = sorted.size; count > 1; count -= count / 2) {
    position += (sorted[position + count / 2] <= value) * (count / 2);
  }
  return position;
}

// Block b has the rows from starts[b] to starts[b + 1]. Returns the blocks that `rows` lie in, in
// rising order. rows[i] is then row within[i] of the block at position owners[i] of the result.
inline std::vector<int64_t> locate_rows(Span<const int64_t> starts, Span<const int64_t> rows,
                                        Span<int64_t> owners, Span<int64_t> within) {
  require(starts.size > 0 && starts[0] == 0, "starts must begin with 0");
  const auto num_rows = static_cast<size_t>(starts[starts.size - 1]);
  constexpr size_t kSlots = 256;
  std::vector<int64_t> blocks;
  std::array<size_t, kSlots> last_seen{};
  for (size_t i = 0; i < rows.size; ++i) {
    const auto row = static_cast<int64_t>(place_of(rows[i], num_rows));
    const size_t block = last_not_above(starts.slice(0, starts.size - 1), row);
    owners[i] = static_cast<int64_t>(block);
    within[i] = static_cast<int64_t>(static_cast<uint64_t>(row) - starts[block]);
    // A batch mostly lies in a few blocks. Dropping most repeats here leaves little to sort.
    if (last_seen[block % kSlots] != block + 1) blocks.push_back(owners[i]);
    last_seen[block % kSlots] = block + 1;
  }
  std::sort(blocks.begin(), blocks.end());
  blocks.erase(std::unique(blocks.begin(), blocks.end()), blocks.end());
  std::array<size_t, kSlots> likely_position{};
  for (size_t at = 0; at < blocks.size(); ++at) likely_position[blocks[at] % kSlots] = at;
  for (int64_t& owner : owners) {
    size_t position = likely_position[owner % kSlots];
    if (blocks[position] != owner) position = last_not_above({blocks.data(), blocks.size()}, owner);
    owner = static_cast<int64_t>(position);
  }
  return blocks;
}

}  // namespace tfs
