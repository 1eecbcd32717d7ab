// Counter-based random numbers. Every stream is frozen: changing one changes users' results.
#pragma once

#include <cmath>
#include <cstdint>
#include <utility>

#include "span.h"

namespace tfs {

constexpr uint64_t kGoldenGamma = 0x9e3779b97f4a7c15;

// The SplitMix64 finaliser, a bijection.
inline uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// An independent key for the `number`-th class, client or cell under `key`.
inline uint64_t subkey(uint64_t key, uint64_t number) {
  return mix64(key ^ mix64(number + kGoldenGamma));
}

inline uint64_t multiply_high(uint64_t a, uint64_t b) {
#ifdef __SIZEOF_INT128__
  return static_cast<uint64_t>((static_cast<__uint128_t>(a) * b) >> 64);
#else
  const uint64_t a_low = a & 0xffffffff, a_high = a >> 32;
  const uint64_t b_low = b & 0xffffffff, b_high = b >> 32;
  const uint64_t middle = a_high * b_low + ((a_low * b_low) >> 32);
  return a_high * b_high + (middle >> 32) + ((a_low * b_high + (middle & 0xffffffff)) >> 32);
#endif
}

class Random {
 public:
  explicit Random(uint64_t key) : counter_(key) {}

  uint64_t bits() { return mix64(counter_ += kGoldenGamma); }

  // In [0, bound). The bias, at most bound / 2^64, is too small to observe.
  uint64_t below(uint64_t bound) { return multiply_high(bits(), bound); }

  // In (0, 1), so that its logarithm is finite.
  double uniform() {
    return (static_cast<double>(static_cast<int64_t>(bits() >> 12)) + 0.5) * 0x1p-52;
  }

  // Marsaglia's polar method.
  double normal() {
    for (;;) {
      const double x = 2 * uniform() - 1;
      const double y = 2 * uniform() - 1;
      const double radius = x * x + y * y;
      if (radius < 1) return x * std::sqrt(-2 * std::log(radius) / radius);
    }
  }

  // Fisher-Yates from the front: the first `count` items become a uniform draw, and they do not
  // depend on `count`.
  template <class T>
  void shuffle_front(Span<T> items, size_t count) {
    for (size_t i = 0; i < count; ++i) std::swap(items[i], items[i + below(items.size - i)]);
  }

  template <class T>
  void shuffle(Span<T> items) {
    shuffle_front(items, items.size);
  }

 private:
  uint64_t counter_;
};

}  // namespace tfs
