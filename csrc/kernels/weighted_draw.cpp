#include "weighted_draw.h"

#include <algorithm>
#include <numeric>

#include "simd.h"

namespace tfs {
namespace {

double pairwise_sum(Span<const double> values) {
  if (values.size <= 16) return std::accumulate(values.begin(), values.end(), 0.0);
  const size_t half = values.size / 2;
  return pairwise_sum(values.slice(0, half)) + pairwise_sum(values.slice(half, values.size));
}

}  // namespace

WeightedDraw::WeightedDraw(Span<const double> weights, int64_t num_slots, uint64_t key)
    : weights_(weights),
      num_slots_(static_cast<uint64_t>(num_slots)),
      sum_(pairwise_sum(weights)),
      runs_((weights.size + kRunLength - 1) / kRunLength) {
  require(num_slots > 0 && num_slots <= kMaxSlots, "the number of slots is out of range");
  require(sum_ > 0 && std::isfinite(sum_), "the weights must have a positive, finite sum");
  // Floating-point error can put the total one off, with a chance of about num_slots / 2^50.
  Random random(key);
  for (int attempt = 0; round_all(random) != num_slots_; ++attempt) {
    require(attempt < 64, "the weights changed while they were being read");
  }

  while (num_slots_ >> guide_shift_ > runs_.size()) ++guide_shift_;
  guide_.reserve((num_slots_ >> guide_shift_) + 2);
  size_t run = 0;
  for (uint64_t slot = 0; slot < num_slots_; slot += uint64_t{1} << guide_shift_) {
    while (run + 1 < runs_.size() && runs_[run + 1].first_slot <= slot) ++run;
    guide_.push_back(run);
  }
  guide_.push_back(runs_.size() - 1);
}

inline double WeightedDraw::expectation(size_t sample) const {
  const double share = weights_[sample] / sum_;
  require(share >= 0 && share <= 1, "weights must not be negative");
  return share * static_cast<double>(static_cast<int64_t>(num_slots_));
}

// The count so far is always the expectation so far, rounded down or, if `ahead`, up.
uint64_t WeightedDraw::round_all(Random& random) {
  uint64_t slot = 0;
  double carry = 0;  // The fractional part of the expectation so far, and the chance of `ahead`.
  bool ahead = false;
  for (size_t run = 0; run < runs_.size(); ++run) {
    const size_t first = run * kRunLength, count = std::min(kRunLength, weights_.size - first);
    runs_[run].first_slot = slot & 0xffffffffffffff;
    unsigned rounded_up = 0;
    for (size_t i = 0; i < count; ++i) {
      const double expected = expectation(first + i), u = random.uniform();
      const auto whole = static_cast<int64_t>(expected);
      const double fraction = expected - static_cast<double>(whole), reached = carry + fraction;
      const int carries = static_cast<int>(reached);
      const double left = reached - carries;
      const bool stays = ahead & (u * carry < left), gets = ahead | (u * (1 - carry) < fraction);
      const bool now_ahead = (carries & stays) | (~carries & gets);
      const auto extra = static_cast<unsigned>(carries + now_ahead - ahead);
      rounded_up |= extra << i;
      slot += static_cast<uint64_t>(whole) + extra;
      carry = left;
      ahead = now_ahead;
    }
    runs_[run].rounded_up = rounded_up & 0xff;
  }
  return slot;
}

inline size_t WeightedDraw::run_of(uint64_t slot) const {
  const size_t* range = &guide_[slot >> guide_shift_];
  const Run* after = std::upper_bound(&runs_[range[0]] + 1, &runs_[range[1]] + 1, slot,
                                      [](uint64_t s, const Run& r) { return s < r.first_slot; });
  return static_cast<size_t>(after - runs_.data()) - 1;
}

inline size_t WeightedDraw::sample_of(uint64_t slot, size_t run) const {
  const size_t first = run * kRunLength, count = std::min(kRunLength, weights_.size - first);
  uint64_t end = runs_[run].first_slot;
  size_t sample = first;
  for (size_t i = 0; i + 1 < count; ++i) {
    const auto whole = static_cast<int64_t>(expectation(first + i));
    end += static_cast<uint64_t>(whole) + (runs_[run].rounded_up >> i & 1);
    sample += end <= slot;
  }
  return sample;
}

// A loop for each table lets the cache misses of many slots overlap.
void WeightedDraw::apply(Span<int64_t> slots) const {
  constexpr size_t kLanes = 64;
  uint64_t slot[kLanes];
  size_t run[kLanes];
  for (size_t done = 0; done < slots.size; done += kLanes) {
    const size_t count = std::min(kLanes, slots.size - done);
    for (size_t i = 0; i < count; ++i) {
      slot[i] = static_cast<uint64_t>(slots[done + i]);
      require(slot[i] < num_slots_, "a slot lies outside the epoch");
      prefetch(runs_.data(), guide_[slot[i] >> guide_shift_]);
    }
    for (size_t i = 0; i < count; ++i) {
      run[i] = run_of(slot[i]);
      prefetch(weights_.data, run[i] * kRunLength);
      prefetch(weights_.data, run[i] * kRunLength + kRunLength - 2);
    }
    for (size_t i = 0; i < count; ++i) {
      slots[done + i] = static_cast<int64_t>(sample_of(slot[i], run[i]));
    }
  }
}

}  // namespace tfs
