// MindRecord's shuffle: libstdc++'s std::shuffle on minstd_rand0, spelled out so that it is the
// same with every C++ library.
#pragma once

#include <utility>

#include "interrupt.h"
#include "span.h"

namespace tfs {

constexpr uint64_t kMinstdModulus = 2147483647;

inline void mindspore_order(uint32_t seed, Span<int64_t> order) {
  require(order.size <= kMinstdModulus - 2, "too many samples for MindSpore's generator");
  uint64_t state = seed % kMinstdModulus == 0 ? 1 : seed % kMinstdModulus;
  const auto draw = [&](uint64_t bound) {
    const uint64_t scale = (kMinstdModulus - 2) / bound;
    for (;;) {
      state = state * 16807 % kMinstdModulus;
      if ((state - 1) / scale < bound) return (state - 1) / scale;
    }
  };
  interruptible_for(0, order.size, [=](size_t i) { order[i] = static_cast<int64_t>(i); });

  // While size^2 fits the generator's range, one draw serves two swaps.
  constexpr size_t kLargestPaired = 46340;
  size_t i = 1;
  if (order.size > kLargestPaired) {
    interruptible_for(1, order.size, [&](size_t j) { std::swap(order[j], order[draw(j + 1)]); });
    return;
  }
  if (order.size > 0 && order.size % 2 == 0) std::swap(order[i++], order[draw(2)]);
  for (; i < order.size; i += 2) {
    const uint64_t pair = draw((i + 1) * (i + 2));
    std::swap(order[i], order[pair / (i + 2)]);
    std::swap(order[i + 1], order[pair % (i + 2)]);
  }
}

}  // namespace tfs
