// An 8-round Feistel network on 32-bit halves. Frozen: it defines the native order.
//
// A value is high * 2^low_bits + low. The high half counts modulo `high_count`, which need not be
// a power of two, so the domain exceeds the wanted size by only about its square root.
#pragma once

#include <algorithm>
#include <cstdint>

#include "random.h"
#include "simd.h"

namespace tfs::feistel {

constexpr int kRounds = 8;

// Values handled together: few enough to stay in L1, enough to hide the multipliers' latency.
constexpr size_t kLanes = 256;

inline uint32_t bit_width(uint64_t x) {
  uint32_t width = 0;
  for (; x != 0; x >>= 1) ++width;
  return width;
}

struct Shape {
  uint32_t high_count;
  uint32_t high_shift;  // Cuts a hash down to less than 2 * high_count.
  uint32_t low_shift;   // 32 - low_bits.

  // For a size in [1, 2^63), which keeps high_count at most 2^31.
  static Shape covering(uint64_t size) {
    const uint32_t low_bits = std::max(1u, (bit_width(size - 1) + 1) / 2);
    const uint32_t high_count = std::max(2u, static_cast<uint32_t>((size - 1) >> low_bits) + 1);
    return {high_count, 32 - bit_width(high_count - 1), 32 - low_bits};
  }

  TFS_INLINE uint32_t high_of(uint64_t value) const {
    return static_cast<uint32_t>(value >> (32 - low_shift));
  }
  TFS_INLINE uint32_t low_of(uint64_t value) const {
    return static_cast<uint32_t>(value) & (0xffffffffu >> low_shift);
  }
  TFS_INLINE uint64_t join(uint32_t high, uint32_t low) const {
    return uint64_t{high} << (32 - low_shift) | low;
  }
};

struct Keys {
  uint32_t round[kRounds];

  explicit Keys(uint64_t key) {
    Random random(key);
    for (auto& word : round) word = static_cast<uint32_t>(random.bits() >> 32);
  }
};

// The multiplying core of the lowbias32 hash. Callers use its top bits, which are the best mixed.
TFS_INLINE uint32_t hash(uint32_t x) {
  x *= 0x7feb352d;
  return (x ^ (x >> 15)) * 0x846ca68b;
}

// x mod m for x < 2m, in a form that vectorises.
TFS_INLINE uint32_t fold(uint32_t x, uint32_t m) {
  const uint32_t less = x - m;
  return less < x ? less : x;
}

// Both halves add rather than XOR: with XOR some sizes would get even permutations only.
TFS_INLINE uint32_t next_high(uint32_t high, uint32_t low, Shape shape, uint32_t key) {
  const uint32_t step = fold(hash(low ^ key) >> shape.high_shift, shape.high_count);
  return fold(high + step, shape.high_count);
}

TFS_INLINE uint32_t next_low(uint32_t high, uint32_t low, Shape shape, uint32_t key) {
  return (low + (hash(high ^ key) >> shape.low_shift)) & (0xffffffffu >> shape.low_shift);
}

// Encrypts `count` values, where lane i has the shape shape_of(i) and adds tweak_of(i) to the keys.
// A loop for each round keeps the chains of dependent multiplications short.
template <class ShapeOf, class TweakOf>
TFS_INLINE void encrypt(uint32_t* __restrict high, uint32_t* __restrict low, size_t count,
                        const Keys& keys, ShapeOf shape_of, TweakOf tweak_of) {
  for (int r = 0; r < kRounds; r += 2) {
    const uint32_t high_key = keys.round[r], low_key = keys.round[r + 1];
    for (size_t i = 0; i < count; ++i) {
      high[i] = next_high(high[i], low[i], shape_of(i), high_key + tweak_of(i));
    }
    for (size_t i = 0; i < count; ++i) {
      low[i] = next_low(high[i], low[i], shape_of(i), low_key + tweak_of(i));
    }
  }
}

// Cycle walking: encrypts `value` again until it is below `size`. `tweak` varies the keys.
inline uint64_t walk_into_range(uint64_t value, uint64_t size, Shape shape, const Keys& keys,
                                uint32_t tweak) {
  while (value >= size) {
    uint32_t high = shape.high_of(value), low = shape.low_of(value);
    encrypt(&high, &low, 1, keys, [=](size_t) { return shape; }, [=](size_t) { return tweak; });
    value = shape.join(high, low);
  }
  return value;
}

}  // namespace tfs::feistel
