// Reads an image's pixels at given rows and columns, and writes what a table makes of each.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "augment.h"
#include "simd.h"

#ifdef TFS_X86_DISPATCH
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own header.
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace tfs {

// Where a row or a column of the result comes from. From the lowest bit: its place in the stored
// image, a mark for each erasing that covers it, and the table entry of its fill, or 0. A later
// fill has a higher entry, so a pixel's entry is the greatest of its byte and its two fills.
using Origin = uint32_t;
constexpr uint32_t kPlaceBits = 0xFFFF, kFirstMark = 1 << 16, kNumMarks = 7, kFillShift = 23;
constexpr size_t kMaxEntries = size_t{1} << (32 - kFillShift);

// For one thread.
class LookUp {
 public:
  // Neighbours in `xs` must be at most one place apart. `next` is the image to fetch meanwhile.
  template <class T>
  TFS_INLINE void run(const Images& images, const uint8_t* image, const uint8_t* next,
                      Span<const Origin> ys, Span<const Origin> xs, const T* table,
                      size_t num_entries, T* out) {
    const size_t channels = images.shape[1];
    const ptrdiff_t extent = reach(images, 1) + reach(images, 2) + reach(images, 3) + 1;
    const auto strides = images.strides;
    Plane plane{image, strides[2], strides[3], ys, xs, next, 0};
    plane.next_step = std::min<size_t>(kVectorBytes, extent / (channels * ys.size) + 1);
    ptrdiff_t channel_stride = strides[1];

    const size_t lanes = sizeof(T) == 4 ? lanes_for(xs.size) : 1;
    if (lanes > 1) {
      // A vector is loaded whole, so it must hold its lanes' pixels and end within the array.
      const ptrdiff_t bytes_after = images.data + reach(images, 0) - image;
      if (strides[3] > 4 || bytes_after < kVectorBytes ||
          *std::min_element(strides.begin(), strides.end()) < 0) {
        plane.pixels = compact_copy(images, image);
        plane.x_stride = 1;
        plane.y_stride = static_cast<ptrdiff_t>(images.shape[3]);
        channel_stride = plane.y_stride * static_cast<ptrdiff_t>(images.shape[2]);
      }
      lanes == 16 ? cut_into_blocks<16>(plane) : cut_into_blocks<8>(plane);
    }
    const uint8_t* const first_channel = plane.pixels;
    for (size_t c = 0; c < channels; ++c, table += num_entries, out += ys.size * xs.size) {
      plane.pixels = first_channel + static_cast<ptrdiff_t>(c) * channel_stride;
      plane.next_first = c * ys.size * plane.next_step;
#ifdef TFS_X86_DISPATCH
      if constexpr (sizeof(T) == 4) {
        if (lanes == 16) by_16(plane, table, out);
        if (lanes == 8) by_8(plane, table, out);
      }
#endif
      if (lanes == 1) one_by_one(plane, table, out);
    }
  }

 private:
  static constexpr ptrdiff_t kVectorBytes = 64;

  struct Plane {
    const uint8_t* pixels;
    ptrdiff_t y_stride, x_stride;
    Span<const Origin> ys, xs;
    const uint8_t* next;
    size_t next_step, next_first = 0;

    // Each row also asks for its share of the next image.
    TFS_INLINE const uint8_t* row(size_t y) const {
      prefetch_far(next, next_first + y * next_step);
      return pixels + static_cast<ptrdiff_t>(ys[y] & kPlaceBits) * y_stride;
    }
  };

  // Columns that one vector writes. A lane's byte lies in one 32-bit word of the vector loaded.
  struct alignas(kVectorBytes) Block {
    uint32_t word[16], shift[16], fill[16];
    size_t from, to;
  };

  static ptrdiff_t reach(const Images& images, size_t axis) {
    return static_cast<ptrdiff_t>(images.shape[axis] - 1) * std::abs(images.strides[axis]);
  }

  static size_t lanes_for(size_t width) {
    const SimdLevel level = active_simd_level.load(std::memory_order_relaxed);
    if (level == SimdLevel::kAvx512 && width >= 16) return 16;
    return level != SimdLevel::kBaseline && width >= 8 ? 8 : 1;
  }

  const uint8_t* compact_copy(const Images& images, const uint8_t* image) {
    const auto channels = static_cast<ptrdiff_t>(images.shape[1]),
               height = static_cast<ptrdiff_t>(images.shape[2]),
               width = static_cast<ptrdiff_t>(images.shape[3]);
    const auto strides = images.strides;
    copy_.resize(static_cast<size_t>(channels * height * width + kVectorBytes));
    uint8_t* to = copy_.data();
    for (ptrdiff_t c = 0; c < channels; ++c) {
      for (ptrdiff_t y = 0; y < height; ++y) {
        const uint8_t* row = image + c * strides[1] + y * strides[2];
        for (ptrdiff_t x = 0; x < width; ++x) *to++ = row[x * strides[3]];
      }
    }
    return copy_.data();
  }

  template <size_t kLanes>
  TFS_INLINE void cut_into_blocks(const Plane& plane) {
    const auto stride = static_cast<uint32_t>(plane.x_stride);
    blocks_.resize((plane.xs.size + kLanes - 1) / kLanes);
    for (size_t b = 0; b < blocks_.size(); ++b) {
      Block& block = blocks_[b];
      block.to = std::min(b * kLanes, plane.xs.size - kLanes);  // The last may overlap.
      const Origin* __restrict xs = plane.xs.data + block.to;
      uint32_t least = kPlaceBits;
      for (size_t i = 0; i < kLanes; ++i) least = std::min(least, xs[i] & kPlaceBits);
      block.from = least * stride;
      for (size_t i = 0; i < kLanes; ++i) {
        const uint32_t byte = ((xs[i] & kPlaceBits) - least) * stride;
        block.word[i] = byte / 4;
        block.shift[i] = byte % 4 * 8;
        block.fill[i] = xs[i] >> kFillShift;
      }
    }
  }

  template <class T>
  static TFS_INLINE void one_by_one(const Plane plane, const T* table, T* __restrict out) {
    for (size_t y = 0; y < plane.ys.size; ++y) {
      const uint8_t* row = plane.row(y);
      const uint32_t fill = plane.ys[y] >> kFillShift;
      for (const Origin x : plane.xs) {
        const uint32_t byte = row[static_cast<ptrdiff_t>(x & kPlaceBits) * plane.x_stride];
        *out++ = table[std::max(byte, std::max(fill, x >> kFillShift))];
      }
    }
  }

#ifdef TFS_X86_DISPATCH
  __attribute__((target("avx2"))) void by_8(const Plane plane, const uint32_t* table,
                                            uint32_t* out) const {
    using Vector = __m256i_u;
    const Span<const Block> blocks{blocks_.data(), blocks_.size()};
    for (size_t y = 0; y < plane.ys.size; ++y, out += plane.xs.size) {
      const uint8_t* row = plane.row(y);
      const __m256i fill = _mm256_set1_epi32(static_cast<int>(plane.ys[y] >> kFillShift));
      for (const Block& block : blocks) {
        __m256i at = *reinterpret_cast<const Vector*>(row + block.from);
        at = _mm256_permutevar8x32_epi32(at, *reinterpret_cast<const Vector*>(block.word));
        at = _mm256_srlv_epi32(at, *reinterpret_cast<const Vector*>(block.shift));
        at = _mm256_max_epu32(_mm256_and_si256(at, _mm256_set1_epi32(255)), fill);
        at = _mm256_max_epu32(at, *reinterpret_cast<const Vector*>(block.fill));
        *reinterpret_cast<Vector*>(out + block.to) =
            _mm256_i32gather_epi32(reinterpret_cast<const int*>(table), at, 4);
      }
    }
  }

  __attribute__((target("avx512f"))) void by_16(const Plane plane, const uint32_t* table,
                                                uint32_t* out) const {
    const Span<const Block> blocks{blocks_.data(), blocks_.size()};
    for (size_t y = 0; y < plane.ys.size; ++y, out += plane.xs.size) {
      const uint8_t* row = plane.row(y);
      const __m512i fill = _mm512_set1_epi32(static_cast<int>(plane.ys[y] >> kFillShift));
      for (const Block& block : blocks) {
        __m512i at = _mm512_loadu_si512(row + block.from);
        at = _mm512_permutexvar_epi32(_mm512_load_si512(block.word), at);
        at = _mm512_srlv_epi32(at, _mm512_load_si512(block.shift));
        at = _mm512_max_epu32(_mm512_and_si512(at, _mm512_set1_epi32(255)), fill);
        at = _mm512_max_epu32(at, _mm512_load_si512(block.fill));
        _mm512_storeu_si512(out + block.to, _mm512_i32gather_epi32(at, table, 4));
      }
    }
  }
#endif

  std::vector<Block> blocks_;
  std::vector<uint8_t> copy_;
};

}  // namespace tfs
