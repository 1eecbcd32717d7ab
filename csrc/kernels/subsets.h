// Random subsets of groups. Frozen: they define which samples a reshuffle moves.
#pragma once

#include <numeric>
#include <vector>

#include "gather.h"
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

// items[places[i]] = the item that stood at places[order[i]]. `order` is overwritten.
inline void permute_places(Span<int64_t> items, Span<const int64_t> places, Span<int64_t> order) {
  constexpr size_t kLookAhead = 32;
  require(places.size == order.size, "each place needs one entry of the order");
  std::vector<int64_t> taken(places.size);
  gather({items.data, items.size}, places, Span<int64_t>{taken.data(), taken.size()}, 1);
  gather({taken.data(), taken.size()}, {order.data, order.size}, order, 1);
  for (size_t i = 0; i < places.size; ++i) {
    if (i + kLookAhead < places.size) {
      prefetch(items.data, static_cast<uint64_t>(places[i + kLookAhead]));
    }
    const auto place = static_cast<uint64_t>(places[i]);
    require(place < items.size, "a place lies outside the array");
    items[place] = order[i];
  }
}

}  // namespace tfs
