// Copies chosen rows of a table, bounds-checked, with the cache misses overlapped.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <vector>

#include "short_job.h"
#include "simd.h"
#include "span.h"

namespace tfs {

constexpr size_t kCacheLine = 64, kWideRow = 24 * kCacheLine;
// Wide rows are copied side by side, since the processor fetches several streams from memory almost
// twice as fast as one. More than four push each other out of the first cache level.
constexpr size_t kRowsAtOnce = 4;

// A negative row counts from the end.
TFS_INLINE uint64_t place_of(int64_t row, size_t num_rows) {
  const uint64_t place = static_cast<uint64_t>(row) + (row < 0 ? num_rows : 0);
  if (place >= num_rows) throw std::out_of_range("an index lies outside the array");
  return place;
}

// `Width` is size_t, or a constant that lets the compiler copy a row without a call.
template <class Width>
void gather_one_by_one(const uint8_t* table, size_t num_rows, Width width, Span<const int64_t> rows,
                       uint8_t* out) {
  constexpr size_t kLead = 32;
  for (size_t i = 0, asked = 0; i < rows.size; ++i) {
    for (; asked < std::min(i + kLead, rows.size); ++asked) {
      const uint64_t start = static_cast<uint64_t>(rows[asked]) * width;
      const size_t length = std::min<size_t>(width, kWideRow);
      for (size_t at = 0; at < length; at += kCacheLine) prefetch_far(table, start + at);
      if (width > sizeof(uint64_t)) prefetch_far(table, start + width - 1);
    }
    std::memcpy(out + i * width, table + place_of(rows[i], num_rows) * width, width);
  }
}

inline void gather_side_by_side(const uint8_t* table, size_t num_rows, size_t width,
                                Span<const int64_t> rows, uint8_t* out) {
  size_t first = 0;
  for (; first + kRowsAtOnce <= rows.size; first += kRowsAtOnce, out += kRowsAtOnce * width) {
    const uint8_t* from[kRowsAtOnce];
    uint64_t next[kRowsAtOnce];
    for (size_t k = 0; k < kRowsAtOnce; ++k) {
      from[k] = table + place_of(rows[first + k], num_rows) * width;
      const int64_t later = rows[std::min(first + kRowsAtOnce + k, rows.size - 1)];
      next[k] = static_cast<uint64_t>(later) * width;
    }
    const auto copy_line = [&](size_t at) {
      for (size_t k = 0; k < kRowsAtOnce; ++k) {
        prefetch_far(table, next[k] + at);
        std::memcpy(out + k * width + at, from[k] + at, kCacheLine);
      }
    };
    for (size_t at = 0; at + kCacheLine < width; at += kCacheLine) copy_line(at);
    copy_line(width - kCacheLine);  // It may overlap the one before.
  }
  gather_one_by_one(table, num_rows, width, rows.slice(first, rows.size), out);
}

// Fills `out` with table[rows]. The table has `num_rows` rows of `width` bytes.
inline void gather_rows(const uint8_t* table, size_t num_rows, size_t width,
                        Span<const int64_t> rows, uint8_t* out) {
  if (width >= kWideRow) return gather_side_by_side(table, num_rows, width, rows, out);
  const auto gather = [&](auto known) { gather_one_by_one(table, num_rows, known, rows, out); };
  if (width == 1) return gather(std::integral_constant<size_t, 1>{});
  if (width == 4) return gather(std::integral_constant<size_t, 4>{});
  if (width == 8) return gather(std::integral_constant<size_t, 8>{});
  if (width == 64) return gather(std::integral_constant<size_t, 64>{});
  gather(width);
}

// Fills row i of `out` with tables[owners[i]][rows[i]]. All rows have `width` bytes, at least one.
inline void gather_from_tables(Span<const Span<const uint8_t>> tables, size_t width,
                               Span<const int64_t> owners, Span<const int64_t> rows, uint8_t* out) {
  std::vector<const uint8_t*> from(rows.size);
  for (size_t i = 0; i < rows.size; ++i) {
    const auto table = tables[place_of(owners[i], tables.size)];
    from[i] = table.data + place_of(rows[i], table.size / width) * width;
  }
  constexpr size_t kLead = 4;
  for (size_t i = 0; i < rows.size; ++i) {
    const uint8_t* later = from[std::min(i + kLead, rows.size - 1)];
    for (size_t at = 0; at < std::min(width, kWideRow); at += kCacheLine) prefetch_far(later, at);
    std::memcpy(out + i * width, from[i], width);
  }
}

// Some rows to copy from a table, and where to.
struct RowCopy {
  const uint8_t* table;
  size_t num_rows;
  size_t width;
  Span<const int64_t> rows;
  uint8_t* out;
};

inline void gather_all(const std::vector<RowCopy>& copies, size_t max_threads) {
  constexpr size_t kPieceBytes = size_t{1} << 17, kBytesPerThread = size_t{1} << 19;
  std::vector<RowCopy> pieces;
  size_t bytes = 0;
  for (const RowCopy& copy : copies) {
    const size_t row_cost = std::max(copy.width, kCacheLine);
    const size_t step = (1 + kPieceBytes / row_cost / kRowsAtOnce) * kRowsAtOnce;
    bytes += copy.rows.size * row_cost;
    for (size_t first = 0; first < copy.rows.size; first += step) {
      const auto rows = copy.rows.slice(first, std::min(first + step, copy.rows.size));
      pieces.push_back(
          {copy.table, copy.num_rows, copy.width, rows, copy.out + first * copy.width});
    }
  }
  run_pieces(pieces.size(), std::min(max_threads, bytes / kBytesPerThread), [&](size_t i) {
    const RowCopy& piece = pieces[i];
    gather_rows(piece.table, piece.num_rows, piece.width, piece.rows, piece.out);
  });
}

}  // namespace tfs
