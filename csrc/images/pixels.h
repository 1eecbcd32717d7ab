// How the image kernels see pixels in memory.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "../kernels/simd.h"
#include "../kernels/span.h"

namespace tfs::images {

// A number for each axis. The rows come first, so a size is a height and a width.
using Sides = std::array<int32_t, 2>;
constexpr size_t kRows = 0, kColumns = 1;

inline size_t area_of(Sides sides) { return static_cast<size_t>(sides[0]) * sides[1]; }

struct Box {
  Sides first, sides;
};

// The bytes red, green and blue, and a fourth that means nothing. A grey image has its value in
// all three, so each kernel is written for colour only.
using Pixel = uint32_t;

TFS_INLINE int32_t channel_of(Pixel pixel, int channel) {
  return static_cast<int32_t>(pixel >> 8 * channel & 255);
}

TFS_INLINE Pixel pixel_of(int32_t red, int32_t green, int32_t blue) {
  return static_cast<Pixel>(red | green << 8 | blue << 16);
}

TFS_INLINE int32_t clamped_to_byte(int32_t value) {
  const int32_t positive = value < 0 ? 0 : value;
  return positive > 255 ? 255 : positive;
}

// Rows of pixels, `stride` pixels apart.
struct Image {
  Pixel* data;
  ptrdiff_t stride;
  Sides sides;

  Pixel* row(ptrdiff_t y) const { return data + y * stride; }
  Image part(Box box) const { return {row(box.first[0]) + box.first[1], stride, box.sides}; }
};

// An image of the caller's, with bytes or floats in any layout.
struct Source {
  const uint8_t* data;
  const uint8_t* end;  // Memory may be read up to here.
  int32_t channels;
  Sides sides;
  ptrdiff_t channel_stride, y_stride, x_stride;  // In bytes.

  Source part(Box box) const {
    Source part = *this;
    part.data += box.first[0] * y_stride + box.first[1] * x_stride;
    part.sides = box.sides;
    return part;
  }
};

inline Source source_of(Image image) {
  const Pixel* end = image.row(image.sides[0] - 1) + image.sides[1];
  return {reinterpret_cast<const uint8_t*>(image.data),
          reinterpret_cast<const uint8_t*>(end),
          3,
          image.sides,
          1,
          image.stride * 4,
          4};
}

// Memory for one image at a time. It grows as needed, and is not cleared.
class Canvas {
 public:
  Image image(Sides sides) {
    constexpr size_t kAlignment = 64;  // So that few vectors lie across two cache lines.
    if (area_of(sides) > capacity_) {
      *this = {};
      pixels_.reset(new Pixel[area_of(sides) + kAlignment / sizeof(Pixel)]);
      capacity_ = area_of(sides);
    }
    const size_t gap = -reinterpret_cast<uintptr_t>(pixels_.get()) % kAlignment;
    return {pixels_.get() + gap / sizeof(Pixel), sides[1], sides};
  }

  size_t capacity() const { return capacity_; }

 private:
  std::unique_ptr<Pixel[]> pixels_;
  size_t capacity_ = 0;
};

// Two canvases that take turns, for kernels that each read only what the one before has written.
class Canvases {
 public:
  Image next(Sides sides) { return both_[++turn_ % 2].image(sides); }
  size_t capacity() const { return both_[0].capacity() + both_[1].capacity(); }

 private:
  Canvas both_[2];
  size_t turn_ = 0;
};

}  // namespace tfs::images
