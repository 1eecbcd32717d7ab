// Maps the slots of a weighted epoch to samples. Frozen: it defines the weighted order.
//
// A sample owns as many consecutive slots as it is expected to be drawn, rounded up or down by
// Chromy's sequential method: the total is exact, and each rounding is unbiased. It keeps two bytes
// a sample however many slots there are, and the weights must outlive it.
#pragma once

#include <vector>

#include "random.h"
#include "span.h"

namespace tfs {

class WeightedDraw {
 public:
  // Up to here, the rounding errors of all expectations add up to far less than one draw.
  static constexpr int64_t kMaxSlots = int64_t{1} << 44;

  WeightedDraw(Span<const double> weights, int64_t num_slots, uint64_t key);

  // Replaces each slot by the position of its weight.
  void apply(Span<int64_t> slots) const;

 private:
  static constexpr size_t kRunLength = 8;

  // Consecutive samples, whose counts a lookup works out again.
  struct Run {
    uint64_t first_slot : 56;
    uint64_t rounded_up : kRunLength;  // A bit for each sample.
  };

  double expectation(size_t sample) const;
  uint64_t round_all(Random& random);
  size_t run_of(uint64_t slot) const;
  size_t sample_of(uint64_t slot, size_t run) const;

  Span<const double> weights_;
  uint64_t num_slots_;
  double sum_;
  std::vector<Run> runs_;
  std::vector<size_t> guide_;  // The run of slot i << guide_shift_, where a search starts.
  uint32_t guide_shift_ = 0;
};

}  // namespace tfs
