// Ways of dealing items to clients. Frozen: they define the partitions.
#pragma once

#include "interrupt.h"
#include "random.h"

namespace tfs {

// Gives the order of random.shuffle(items).
template <class T>
void interruptible_shuffle(Random& random, Span<T> items) {
  interruptible_blocks(0, items.size, [&](size_t first, size_t last) {
    random.shuffle_front(items.slice(first, items.size), last - first);
  });
}

// Shuffles each group of `items` in place.
void shuffle_groups(Span<int64_t> items, const Groups& groups, uint64_t key, size_t max_threads);

// Gives each client a Dir(alphas) mix over the classes. In `turns` order the clients draw one
// sample each from the classes that have any left. Fills each class's part of `owners` with its
// owners, and with -1 for the samples that nobody drew.
void draw_from_mixes(const Groups& classes, const Groups& clients, Span<const int64_t> turns,
                     Span<const double> alphas, uint64_t key, Span<int64_t> owners);

// `class_sets` has `set_size` distinct classes for each client. Randomises who holds what, keeping
// the number of holders of each class (the Curveball algorithm of Strona et al. 2014).
void swap_classes(Span<int64_t> class_sets, size_t set_size, size_t num_classes, uint64_t key);

// Puts each item, largest first, into the lightest bin. Ties go to fewer items, then the lower bin.
void pack_by_size(Span<const int64_t> sizes, size_t num_bins, Span<int64_t> bins);

}  // namespace tfs
