// Swaps the rows and the columns of an image.
#pragma once

#include "intrinsics.h"
#include "pixels.h"

namespace tfs::images {

#ifdef TFS_X86_DISPATCH
// Takes blocks of 8 x 8 pixels, of which the last in each direction may overlap.
__attribute__((target("avx2"))) inline void transpose_by_8(Image in, Image out) {
  for (int32_t next_y = 0; next_y < in.sides[0]; next_y += 8) {
    const int32_t y = std::min(next_y, in.sides[0] - 8);
    for (int32_t next_x = 0; next_x < in.sides[1]; next_x += 8) {
      const int32_t x = std::min(next_x, in.sides[1] - 8);
      for (const int32_t left : {x, x + 4}) {
        // Each half of a vector transposes 4 x 4 pixels of its own.
        __m256i rows[4];
        for (int i = 0; i < 4; ++i) {
          rows[i] = _mm256_loadu2_m128i(reinterpret_cast<__m128i_u*>(in.row(y + i + 4) + left),
                                        reinterpret_cast<__m128i_u*>(in.row(y + i) + left));
        }
        const __m256i pairs[] = {
            _mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3]),
            _mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3])};
        for (const int i : {0, 2}) {
          _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(out.row(left + i) + y),
                              _mm256_unpacklo_epi64(pairs[i], pairs[i + 1]));
          _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(out.row(left + i + 1) + y),
                              _mm256_unpackhi_epi64(pairs[i], pairs[i + 1]));
        }
      }
    }
  }
}
#endif

inline void transpose(Image in, Image out) {
#ifdef TFS_X86_DISPATCH
  if (active_simd_level != SimdLevel::kBaseline && std::min(in.sides[0], in.sides[1]) >= 8) {
    return transpose_by_8(in, out);
  }
#endif
  for (int32_t y = 0; y < in.sides[0]; ++y) {
    for (int32_t x = 0; x < in.sides[1]; ++x) out.row(x)[y] = in.row(y)[x];
  }
}

}  // namespace tfs::images
