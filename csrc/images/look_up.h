// Reads an image's pixels at given rows and columns, and writes what a table makes of each.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <vector>

#include "intrinsics.h"
#include "moves.h"

namespace tfs::images {

struct Normalisation {
  float mean, deviation;
};

// (byte * scale[0] + byte * scale[1] - mean) / deviation
struct Formula {
  float scale[2], mean, deviation;
};

// For each channel, what the 256 bytes become, and then what the chain's fills do.
struct Table {
  const void* items = nullptr;
  size_t item_size = 0, num_entries = 0;
  int32_t channels = 0;
  // For each channel, the last normalisation among the steps, or one that changes nothing.
  std::vector<Normalisation> normalisations;
  // For all channels, or for none. Computing an entry is faster than looking it up.
  std::vector<Formula> formulas;
  bool keeps_bytes = false;  // Whether each byte stays as it is.

  template <class T>
  const T* row(int32_t channel) const {
    return static_cast<const T*>(items) + static_cast<size_t>(channel) * num_entries;
  }
};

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

inline bool keeps_bytes(const Table& table) {
  bool keeps = table.item_size == 1;
  for (int32_t c = 0; keeps && c < table.channels; ++c) {
    for (uint32_t byte = 0; byte < kFirstFill; ++byte) keeps &= table.row<uint8_t>(c)[byte] == byte;
  }
  return keeps;
}

// Gives a table of floats its formulas, if they yield each entry to the bit on this processor.
inline void find_formulas([[maybe_unused]] Table& table) {
#ifdef TFS_X86_DISPATCH
  if (table.num_entries > kFirstFill + 16 || best_simd_level() != SimdLevel::kAvx512) return;
  constexpr float kScale = 1.0f / 255;
  // torchvision's v1 divides by 255, which takes a second term. Its v2 multiplies, or does not
  // scale.
  constexpr float kScales[][2] = {
      {kScale, static_cast<float>(1.0 / 255 - kScale)}, {kScale, 0}, {1, 0}};
  for (const auto& [first, second] : kScales) {
    for (int32_t c = 0; c < table.channels; ++c) {
      const auto [mean, deviation] = table.normalisations[c];
      const Formula formula{{first, second}, mean, deviation};
      if (gives(formula, table.row<uint32_t>(c))) table.formulas.push_back(formula);
    }
    if (table.formulas.size() == table.normalisations.size()) return;
    table.formulas.clear();
  }
#endif
}

// For one thread.
class LookUp {
 public:
  // Neighbours in `xs` must be at most one place apart. `next` is the image to fetch meanwhile.
  template <class T>
  TFS_INLINE void run(Source in, const Table& table, const uint8_t* next, Span<const Origin> ys,
                      Span<const Origin> xs, T* out) {
    const size_t lanes = sizeof(T) == 4 ? lanes_for(xs.size) : 1;
    // A vector is loaded whole, so it must hold the pixels of all its lanes.
    if (lanes > 1 && (in.x_stride > 4 || in.x_stride < 0)) in = compact_copy(in);
    Plane plane{in.data, in.end, in.y_stride, in.x_stride, ys, xs, next};
    plane.next_step = std::min<size_t>(kVectorBytes, area_of(in.sides) / ys.size + 1);
    if (lanes > 1) lanes == 16 ? cut_into_blocks<16>(plane) : cut_into_blocks<8>(plane);

    for (int32_t c = 0; c < in.channels; ++c, out += ys.size * xs.size) {
      plane.pixels = in.data + c * in.channel_stride;
      plane.next_first = static_cast<size_t>(c) * ys.size * plane.next_step;
      const T* entries = table.row<T>(c);
#ifdef TFS_X86_DISPATCH
      if constexpr (sizeof(T) == 4) {
        const ptrdiff_t last_row = std::max<ptrdiff_t>(0, (in.sides[0] - 1) * in.y_stride);
        if (lanes == 16 && table.formulas.empty()) {
          by_16<false, true>(plane, entries, table.num_entries, {}, out);
        } else if (lanes == 16 && plane.end - plane.pixels < last_row + plane.reach) {
          by_16<true, true>(plane, entries, table.num_entries, table.formulas[c], out);
        } else if (lanes == 16) {
          by_16<true, false>(plane, entries, table.num_entries, table.formulas[c], out);
        }
        if (lanes == 8) by_8(plane, entries, out);
      }
#endif
      for (size_t y = 0; lanes == 1 && y < ys.size; ++y) {
        one_by_one(plane, y, entries, out + y * xs.size);
      }
    }
  }

 private:
  static constexpr ptrdiff_t kVectorBytes = 64;

  struct Plane {
    const uint8_t *pixels, *end;
    ptrdiff_t y_stride, x_stride;
    Span<const Origin> ys, xs;
    const uint8_t* next;
    size_t next_step = 0, next_first = 0;
    ptrdiff_t reach = 0;  // How far into a row its vectors are loaded.

    // Each row also asks for its share of the next image.
    TFS_INLINE const uint8_t* row(size_t y) const {
      prefetch_far(next, next_first + y * next_step);
      return pixels + static_cast<ptrdiff_t>(ys[y] & kPlaceBits) * y_stride;
    }
  };

  // Columns that one vector writes. A lane gets the 32-bit `word` of the loaded vector that holds
  // its byte. `byte` is the control of a shuffle that keeps only that byte, in the lane's lowest
  // place.
  struct alignas(kVectorBytes) Block {
    uint32_t word[16], byte[16], fill[16];
    size_t from, to;
  };

  static size_t lanes_for(size_t width) {
    const SimdLevel level = active_simd_level.load(std::memory_order_relaxed);
    if (level == SimdLevel::kAvx512 && width >= 16) return 16;
    return level != SimdLevel::kBaseline && width >= 8 ? 8 : 1;
  }

  Source compact_copy(Source in) {
    const ptrdiff_t height = in.sides[0], width = in.sides[1];
    copy_.resize(static_cast<size_t>(in.channels * height * width + kVectorBytes));
    uint8_t* to = copy_.data();
    for (ptrdiff_t c = 0; c < in.channels; ++c) {
      for (ptrdiff_t y = 0; y < height; ++y) {
        const uint8_t* row = in.data + c * in.channel_stride + y * in.y_stride;
        for (ptrdiff_t x = 0; x < width; ++x) *to++ = row[x * in.x_stride];
      }
    }
    return {copy_.data(), to + kVectorBytes, in.channels, in.sides, height * width, width, 1};
  }

  template <size_t kLanes>
  TFS_INLINE void cut_into_blocks(Plane& plane) {
    const auto stride = static_cast<uint32_t>(plane.x_stride);
    blocks_.resize((plane.xs.size + kLanes - 1) / kLanes);
    for (size_t b = 0; b < blocks_.size(); ++b) {
      Block& block = blocks_[b];
      block.to = std::min(b * kLanes, plane.xs.size - kLanes);  // The last may overlap.
      const Origin* __restrict xs = plane.xs.data + block.to;
      uint32_t least = kPlaceBits;
      TFS_VECTOR_LOOP
      for (size_t i = 0; i < kLanes; ++i) least = std::min(least, xs[i] & kPlaceBits);
      block.from = least * stride;
      plane.reach = std::max(plane.reach, static_cast<ptrdiff_t>(block.from + 4 * kLanes));
      TFS_VECTOR_LOOP
      for (size_t i = 0; i < kLanes; ++i) {
        const uint32_t byte = ((xs[i] & kPlaceBits) - least) * stride;
        block.word[i] = byte / 4;
        block.byte[i] = 0x80808000 | (static_cast<uint32_t>(i) % 4 * 4 + byte % 4);
        block.fill[i] = xs[i] >> kFillShift;
      }
    }
  }

  template <class T>
  static void one_by_one(const Plane plane, size_t y, const T* table, T* __restrict out) {
    const uint8_t* row = plane.row(y);
    const uint32_t fill = plane.ys[y] >> kFillShift;
    for (const Origin x : plane.xs) {
      const uint32_t byte = row[static_cast<ptrdiff_t>(x & kPlaceBits) * plane.x_stride];
      *out++ = table[std::max(byte, std::max(fill, x >> kFillShift))];
    }
  }

#ifdef TFS_X86_DISPATCH
  __attribute__((target("avx2"))) void by_8(const Plane plane, const uint32_t* table,
                                            uint32_t* out) const {
    using Vector = __m256i_u;
    const Span<const Block> blocks{blocks_.data(), blocks_.size()};
    for (size_t y = 0; y < plane.ys.size; ++y, out += plane.xs.size) {
      const uint8_t* row = plane.row(y);
      if (plane.end - row < plane.reach) {  // A vector would end outside the image's memory.
        one_by_one(plane, y, table, out);
        continue;
      }
      const __m256i fill = _mm256_set1_epi32(static_cast<int>(plane.ys[y] >> kFillShift));
      for (const Block& block : blocks) {
        __m256i at = *reinterpret_cast<const Vector*>(row + block.from);
        at = _mm256_permutevar8x32_epi32(at, *reinterpret_cast<const Vector*>(block.word));
        at = _mm256_shuffle_epi8(at, *reinterpret_cast<const Vector*>(block.byte));
        at = _mm256_max_epu32(at, fill);
        at = _mm256_max_epu32(at, *reinterpret_cast<const Vector*>(block.fill));
        *reinterpret_cast<Vector*>(out + block.to) =
            _mm256_i32gather_epi32(reinterpret_cast<const int*>(table), at, 4);
      }
    }
  }

  // `kChecksEnd` says that a vector might end outside the image's memory.
  template <bool kComputes, bool kChecksEnd>
  __attribute__((target("avx512f,avx512bw"))) void by_16(const Plane plane, const uint32_t* table,
                                                         size_t num_entries, const Formula formula,
                                                         uint32_t* out) const {
    const auto present = static_cast<__mmask16>((1 << std::min<size_t>(num_entries - 256, 16)) - 1);
    const __m512i fills = _mm512_maskz_loadu_epi32(present, table + 256);
    const Span<const Block> blocks{blocks_.data(), blocks_.size()};
    for (size_t y = 0; y < plane.ys.size; ++y, out += plane.xs.size) {
      const uint8_t* row = plane.row(y);
      const ptrdiff_t readable = plane.end - row;
      const __m512i fill = _mm512_set1_epi32(static_cast<int>(plane.ys[y] >> kFillShift));
      for (const Block& block : blocks) {
        const ptrdiff_t rest = readable - static_cast<ptrdiff_t>(block.from);
        __m512i at = !kChecksEnd || rest >= kVectorBytes
                         ? _mm512_loadu_si512(row + block.from)
                         : _mm512_maskz_loadu_epi8((uint64_t{1} << rest) - 1, row + block.from);
        at = _mm512_permutexvar_epi32(_mm512_load_si512(block.word), at);
        at = _mm512_shuffle_epi8(at, _mm512_load_si512(block.byte));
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

}  // namespace tfs::images
