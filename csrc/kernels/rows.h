// Copies chosen rows of a table, bounds-checked, with the cache misses overlapped.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <vector>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "short_job.h"
#include "simd.h"
#include "span.h"

namespace tfs {

constexpr size_t kCacheLine = 64, kStreamAlignment = 16, kPrefetchedBytes = 8192;

// Streaming writes past the cache, which saves reading the destination's old bytes from memory.
template <bool kStream>
TFS_INLINE void copy_line(uint8_t* to, const uint8_t* from) {
#if defined(__SSE2__)
  if constexpr (kStream) {
    for (size_t at = 0; at < kCacheLine; at += kStreamAlignment) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
    return;
  }
#endif
  std::memcpy(to, from, kCacheLine);
}

// `Width` is size_t, or a constant that lets the compiler copy a row without a call.
template <bool kStream, class Width>
void gather_rows_of(const uint8_t* table, size_t num_rows, Width width, Span<const int64_t> rows,
                    uint8_t* out) {
  constexpr size_t kNear = 2;
  const size_t lead = width > 4 * kCacheLine ? 8 : 32;
  const auto offset_of = [&](size_t i) { return static_cast<uint64_t>(rows[i]) * width; };
  for (size_t i = 0, touched = 0; i < rows.size; ++i) {
    // Touching both ends of rows far ahead lets their page-table walks run together.
    for (; touched < std::min(i + lead, rows.size); ++touched) {
      prefetch(table, offset_of(touched));
      if (width > sizeof(uint64_t)) prefetch(table, offset_of(touched) + width - 1);
    }
    const int64_t row = rows[i];
    const uint64_t place = static_cast<uint64_t>(row) + (row < 0 ? num_rows : 0);
    if (place >= num_rows) throw std::out_of_range("an index lies outside the array");
    const uint8_t* from = table + place * width;
    uint8_t* to = out + i * width;
    // Each line that is copied asks for one of a row just ahead.
    const uint64_t ahead = offset_of(std::min(i + kNear, rows.size - 1));
    size_t at = 0;
    for (; at + kCacheLine <= std::min<size_t>(width, kPrefetchedBytes); at += kCacheLine) {
      prefetch(table, ahead + at);
      copy_line<kStream>(to + at, from + at);
    }
    if (at < width) std::memcpy(to + at, from + at, width - at);
  }
}

// The table has `num_rows` rows of `width` bytes. A negative row counts from the end.
inline void gather_rows(const uint8_t* table, size_t num_rows, size_t width,
                        Span<const int64_t> rows, uint8_t* out) {
  const auto gather = [&](auto known) { gather_rows_of<false>(table, num_rows, known, rows, out); };
  if (width == 1) return gather(std::integral_constant<size_t, 1>{});
  if (width == 4) return gather(std::integral_constant<size_t, 4>{});
  if (width == 8) return gather(std::integral_constant<size_t, 8>{});
  gather(width);
}

// Some rows to copy from a table, and where to.
struct RowCopy {
  const uint8_t* table;
  size_t num_rows;
  size_t width;
  Span<const int64_t> rows;
  uint8_t* out;
};

// For a copy whose result would leave the cache before it is read anyway.
inline void stream_rows(const RowCopy& copy) {
  // A line that is written partly past the cache and partly through it is very slow.
  if (copy.width % kCacheLine != 0 || copy.width > kPrefetchedBytes ||
      reinterpret_cast<uintptr_t>(copy.out) % kStreamAlignment != 0) {
    return gather_rows(copy.table, copy.num_rows, copy.width, copy.rows, copy.out);
  }
  gather_rows_of<true>(copy.table, copy.num_rows, copy.width, copy.rows, copy.out);
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

inline void gather_all(const std::vector<RowCopy>& copies, size_t max_threads) {
  constexpr size_t kPieceBytes = size_t{1} << 17, kBytesPerThread = size_t{1} << 19;
  constexpr size_t kStreamedBytes = size_t{16} << 20;
  std::vector<RowCopy> pieces;
  size_t bytes = 0;
  for (const RowCopy& copy : copies) {
    const size_t row_cost = std::max(copy.width, kCacheLine);
    const size_t step = std::max<size_t>(1, kPieceBytes / row_cost);
    bytes += copy.rows.size * row_cost;
    for (size_t first = 0; first < copy.rows.size; first += step) {
      const auto rows = copy.rows.slice(first, std::min(first + step, copy.rows.size));
      pieces.push_back(
          {copy.table, copy.num_rows, copy.width, rows, copy.out + first * copy.width});
    }
  }
  run_pieces(pieces.size(), std::min(max_threads, bytes / kBytesPerThread), [&](size_t i) {
    const RowCopy& piece = pieces[i];
    if (bytes >= kStreamedBytes) return stream_rows(piece);
    gather_rows(piece.table, piece.num_rows, piece.width, piece.rows, piece.out);
  });
}

}  // namespace tfs
