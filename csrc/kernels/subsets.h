// Random subsets of groups. Frozen: they define which samples a reshuffle moves.
#pragma once

#include <numeric>

#include "permutation.h"
#include "random.h"

namespace tfs {

// Fills each of `subsets` with distinct places of the group of the same number.
inline void draw_subsets(const Groups& groups, const Groups& subsets, uint64_t key,
                         Span<int64_t> places) {
  require(groups.count() == subsets.count(), "each group needs one subset");
  for (size_t g = 0; g < groups.count(); ++g) {
    const auto subset = subsets.of(places, g);
    if (subset.size == 0) continue;
    require(subset.size <= groups.size(g), "a subset is larger than its group");
    std::iota(subset.begin(), subset.end(), int64_t{0});
    Permutation(static_cast<int64_t>(groups.size(g)), subkey(key, g)).apply(subset);
    for (int64_t& place : subset) place += static_cast<int64_t>(groups.start(g));
  }
}

}  // namespace tfs
