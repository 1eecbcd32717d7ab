// Packs samples into batches under a budget. Frozen: it defines the batches of TokenBatchSampler.
//
// The samples stand longest first. Each packer writes every sample's batch to `batch_of`, and
// returns the cost of each batch.
#pragma once

#include <vector>

#include "span.h"

namespace tfs {

// The samples of group r have the length lengths[r].
class LengthRuns {
 public:
  static constexpr int64_t kLimit = int64_t{1} << 31;  // Of budget and samples, so that sums fit.

  LengthRuns(Span<const int64_t> lengths, const Groups& samples, int64_t budget);

  const std::vector<int64_t> lengths;
  const Groups samples;
  const int64_t budget;
};

using Costs = std::vector<int64_t>;

// A padded batch costs its longest sample times its count. No packing has fewer batches.
size_t count_padded(const LengthRuns& runs);

// Exactly `count` padded batches of about equal cost, for a count from count_padded to all samples.
Costs pack_padded(const LengthRuns& runs, size_t count, Span<int64_t> batch_of);

// Each sample joins the lightest of `count` batches. Empty if that overfills one.
Costs pack_evenly(const LengthRuns& runs, size_t count, Span<int64_t> batch_of);

// First fit decreasing: one batch after another takes the longest samples that still fit.
Costs pack_tightly(const LengthRuns& runs, Span<int64_t> batch_of);

}  // namespace tfs
