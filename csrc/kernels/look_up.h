// Reads an image's pixels at given rows and columns, and writes what a table makes of each.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <vector>

#include "augment.h"
#include "simd.h"

#ifdef TFS_X86_DISPATCH
#pragma GCC diagnostic push
#ifndef __clang__
// GCC 12 warns of its own header.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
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

#ifdef TFS_X86_DISPATCH
// It multiplies by the reciprocal and corrects the last bit, since dividing is slow.
__attribute__((target("avx512f"))) TFS_INLINE __m512i computed(const Formula& formula,
                                                               __m512i bytes) {
  const __m512 x = _mm512_cvtepi32_ps(bytes), reciprocal = _mm512_set1_ps(1 / formula.deviation);
  const __m512 centred =
      _mm512_fmadd_ps(x, _mm512_set1_ps(formula.scale[0]), x * formula.scale[1]) - formula.mean;
  const __m512 rough = centred * reciprocal;
  const __m512 rest = _mm512_fnmadd_ps(rough, _mm512_set1_ps(formula.deviation), centred);
  return _mm512_castps_si512(_mm512_fmadd_ps(rest, reciprocal, rough));
}

__attribute__((target("avx512f"))) inline bool gives(const Formula formula, const uint32_t* table) {
  __m512i bytes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  for (size_t at = 0; at < 256; at += 16, bytes = _mm512_add_epi32(bytes, _mm512_set1_epi32(16))) {
    if (_mm512_cmpneq_epi32_mask(computed(formula, bytes), _mm512_loadu_si512(table + at)))
      return false;
  }
  return true;
}
#endif

// Returns a formula that gives a channel's table of floats, if this processor would use one.
inline std::optional<Formula> formula_of([[maybe_unused]] const uint32_t* table, size_t num_entries,
                                         double mean, double deviation) {
  const bool is_usual = std::abs(mean) < 1e6 && deviation > 1e-6 && deviation < 1e6;
  if (!is_usual || num_entries > 256 + 16 || active_simd_level != SimdLevel::kAvx512) return {};
#ifdef TFS_X86_DISPATCH
  constexpr float kScale = 1.0f / 255;
  // torchvision's v1 divides by 255, which takes a second term. Its v2 multiplies.
  for (const float second : {static_cast<float>(1.0 / 255 - kScale), 0.0f}) {
    const Formula formula{
        {kScale, second}, static_cast<float>(mean), static_cast<float>(deviation)};
    if (gives(formula, table)) return formula;
  }
#endif
  return {};
}

// For one thread.
class LookUp {
 public:
  // Neighbours in `xs` must be at most one place apart. `next` is the image to fetch meanwhile.
  template <class T>
  TFS_INLINE void run(const Sample& sample, const uint8_t* next, Span<const Origin> ys,
                      Span<const Origin> xs, T* out) {
    const auto& [pipeline, image] = sample;
    const Images& images = pipeline->images;
    const T* table = static_cast<const T*>(pipeline->table);
    const size_t num_entries = pipeline->num_entries;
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
        if (lanes == 16 && pipeline->formulas.empty()) {
          by_16<false>(plane, table, num_entries, {}, out);
        } else if (lanes == 16) {
          by_16<true>(plane, table, num_entries, pipeline->formulas[c], out);
        }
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

  template <bool kComputes>
  __attribute__((target("avx512f"))) void by_16(const Plane plane, const uint32_t* table,
                                                size_t num_entries, const Formula formula,
                                                uint32_t* out) const {
    const auto present = static_cast<__mmask16>((1 << std::min<size_t>(num_entries - 256, 16)) - 1);
    const __m512i fills = _mm512_maskz_loadu_epi32(present, table + 256);
    const Span<const Block> blocks{blocks_.data(), blocks_.size()};
    for (size_t y = 0; y < plane.ys.size; ++y, out += plane.xs.size) {
      const uint8_t* row = plane.row(y);
      const __m512i fill = _mm512_set1_epi32(static_cast<int>(plane.ys[y] >> kFillShift));
      for (const Block& block : blocks) {
        __m512i at = _mm512_loadu_si512(row + block.from);
        at = _mm512_permutexvar_epi32(_mm512_load_si512(block.word), at);
        at = _mm512_srlv_epi32(at, _mm512_load_si512(block.shift));
        at = _mm512_and_si512(at, _mm512_set1_epi32(255));
        const __m512i entry = _mm512_max_epu32(fill, _mm512_load_si512(block.fill));
        const __m512i values =
            kComputes
                ? _mm512_mask_permutexvar_epi32(computed(formula, at),
                                                _mm512_test_epi32_mask(entry, entry), entry, fills)
                : _mm512_i32gather_epi32(_mm512_max_epu32(at, entry), table, 4);
        _mm512_storeu_si512(out + block.to, values);
      }
    }
  }
#endif

  std::vector<Block> blocks_;
  std::vector<uint8_t> copy_;
};

}  // namespace tfs
