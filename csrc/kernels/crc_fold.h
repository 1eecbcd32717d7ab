// Shortens a message to one with the same CRC-32, with nothing but wide XORs.
//
// x^300 + x^155 + x^117 + x^89 + 1 is a multiple of the CRC-32 polynomial. Over GF(2) that stays
// true when x stands for a whole word of 2^k bits. So a byte can be dropped from the front of a
// message once it is XORed into the bytes 145, 183, 211 and 300 words on.
#pragma once

#include <algorithm>

#include "simd.h"
#include "span.h"

namespace tfs {

inline constexpr size_t kFoldWord = 32;
inline constexpr size_t kFoldedSize = 300 * kFoldWord;

namespace detail {

// Adds to each byte what the dropped bytes before it have left to it. Those lie before `dropped`,
// which may be `out`.
TFS_INLINE void settle(const uint8_t* __restrict bytes, size_t size, const uint8_t* dropped,
                       uint8_t* out) {
  const uint8_t* first = dropped - kFoldedSize;
  for (size_t i = 0; i < size; ++i) {
    out[i] = bytes[i] ^ first[i] ^ first[i + 89 * kFoldWord] ^ first[i + 117 * kFoldWord] ^
             first[i + 155 * kFoldWord];
  }
}

TFS_INLINE void fold(Span<const uint8_t> message, uint32_t state, uint8_t* out) {
  constexpr size_t kBlock = kFoldedSize;
  alignas(64) uint8_t window[kFoldedSize + kBlock] = {};
  uint8_t* block = window + kFoldedSize;
  // The register's first state counts as XORed into the first four bytes.
  for (size_t i = 0; i < 4; ++i) window[i] = static_cast<uint8_t>(state >> (8 * i));

  const size_t num_dropped = message.size - kFoldedSize;
  for (size_t start = 0; start < num_dropped; start += kBlock) {
    const size_t size = std::min(kBlock, num_dropped - start);
    settle(message.data + start, size, block, block);
    std::copy_n(window + size, kFoldedSize, window);
  }
  std::fill_n(block, kBlock, uint8_t{0});  // The bytes that are kept leave nothing to others.
  settle(message.data + num_dropped, kFoldedSize, block, out);
}

}  // namespace detail

// A CRC register that starts at 0 ends `out` as one that starts at `state` ends `message`.
inline void fold_crc32(Span<const uint8_t> message, uint32_t state, Span<uint8_t> out) {
  require(message.size >= kFoldedSize, "a message is too short to fold");
  require(out.size == kFoldedSize, "the output of a fold has the wrong length");
  run_simd<detail::fold>(message, state, out.data);
}

}  // namespace tfs
