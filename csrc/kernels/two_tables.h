// Copies chosen rows of a rank's own table and of its arrivals, each only once.
#pragma once

#include <cstring>

#include "simd.h"
#include "span.h"

namespace tfs {

// The rows of `second` are numbered on from those of `first`. A row has `width` bytes.
inline void gather_rows_of_two(Span<const uint8_t> first, Span<const uint8_t> second, size_t width,
                               Span<const int64_t> rows, uint8_t* out) {
  constexpr size_t kLookAhead = 8;
  const size_t num_first = first.size / width, num_rows = num_first + second.size / width;
  const auto source = [&](size_t i) {
    const auto row = static_cast<uint64_t>(rows[i]);
    if (row >= num_rows) throw std::out_of_range("an index lies outside the array");
    return row < num_first ? first.data + row * width : second.data + (row - num_first) * width;
  };
  for (size_t i = 0; i < rows.size; ++i) {
    if (i + kLookAhead < rows.size) prefetch(source(i + kLookAhead), 0);
    std::memcpy(out + i * width, source(i), width);
  }
}

}  // namespace tfs
