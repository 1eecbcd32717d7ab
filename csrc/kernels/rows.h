// Copies chosen rows of a table, bounds-checked, with the cache misses overlapped.
#pragma once

#include <algorithm>
#include <cstring>

#include "simd.h"
#include "span.h"

namespace tfs {

// The table has `num_rows` rows of `width` bytes. A negative row counts from the end.
inline void gather_rows(const uint8_t* table, size_t num_rows, size_t width,
                        Span<const int64_t> rows, uint8_t* out) {
  constexpr size_t kGroup = 64, kLookAhead = 2, kLine = 64, kHeadBytes = 1024;
  const uint8_t* sources[kGroup];
  for (size_t first = 0; first < rows.size; first += kGroup) {
    const size_t count = std::min(kGroup, rows.size - first);
    // Touching both ends of a group's rows first lets their page-table walks run together.
    for (size_t i = 0; i < count; ++i) {
      const int64_t row = rows[first + i];
      const uint64_t place = static_cast<uint64_t>(row) + (row < 0 ? num_rows : 0);
      if (place >= num_rows) throw std::out_of_range("an index lies outside the array");
      sources[i] = table + place * width;
      prefetch(sources[i], 0);
      prefetch(sources[i], width - 1);
    }
    for (size_t i = 0; i < count && width > 0; ++i) {
      const uint8_t* ahead = sources[std::min(i + kLookAhead, count - 1)];
      for (size_t at = kLine; at < std::min(width, kHeadBytes); at += kLine) prefetch(ahead, at);
      std::memcpy(out + (first + i) * width, sources[i], width);
    }
  }
}

}  // namespace tfs
