// Ways of dealing items to clients. Frozen: they define the partitions.
#pragma once

#include "span.h"

namespace tfs {

// Shuffles each group of `items` in place.
void shuffle_groups(Span<int64_t> items, const Groups& groups, uint64_t key, size_t max_threads);

// Gives each client a Dir(alpha) mix over the classes. In `turns` order the clients draw one sample
// each from the classes that have any left. Fills each class's part of `owners` with its owners.
void draw_from_mixes(const Groups& classes, const Groups& clients, Span<const int64_t> turns,
                     double alpha, uint64_t key, Span<int64_t> owners);

// `class_sets` has `set_size` distinct classes for each client. Randomises who holds what, keeping
// the number of holders of each class (the Curveball algorithm of Strona et al. 2014).
void swap_classes(Span<int64_t> class_sets, size_t set_size, size_t num_classes, uint64_t key);

// Puts each item, largest first, into the lightest bin. Ties go to fewer items, then the lower bin.
void pack_by_size(Span<const int64_t> sizes, size_t num_bins, Span<int64_t> bins);

}  // namespace tfs
