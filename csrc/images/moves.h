// Padding, cropping, flipping and erasing.
//
// These copy whole rows and whole columns. So any number of them in a row are applied to two lists
// of coordinates, and each pixel is then copied once.
#pragma once

#include <cstring>

#include "plan.h"

namespace tfs::images {

struct Border {
  Padding mode;
  uint32_t fill;
  bool mirrors_once;  // Whether a mirrored margin must fit into the image, as it must for tensors.
};

// What is added before the image, and after it.
using Margins = std::array<Sides, 2>;

Step pad(Margins margins, Border border);
Step center_crop(Sides size, uint32_t fill);
// Version 1 of torchvision pads twice if it must, and draws both offsets or neither. Version 2 pads
// once, and draws an offset for each side that is too long.
Step random_crop(Sides size, Margins margins, bool pad_if_needed, Border border, bool is_v2);
Step flip(size_t axis);
Step erase(Bounds share, Bounds log_ratio, uint32_t fill);

// Where a row or a column of the result comes from. From the lowest bit: its place in the image, a
// mark for each erasing that covers it, and the table entry of its fill, or 0. The fills follow the
// 256 bytes in the order of their steps, so a pixel's entry is the greatest of its byte and the
// fills of its row and its column.
using Origin = uint32_t;
constexpr uint32_t kPlaceBits = 0xFFFF, kFirstMark = 1 << 16, kNumMarks = 7, kFillShift = 23;
constexpr uint32_t kFirstFill = 256, kMaxEntries = 1 << (32 - kFillShift);

// The combined effect of some moves.
class Trace {
 public:
  // `sides` is the size after the moves.
  void follow(Span<const Operation> moves, Sides sides);

  Span<const Origin> ys() const { return {origins_.data(), static_cast<size_t>(sides_[0])}; }
  Span<const Origin> xs() const { return {ys().end(), static_cast<size_t>(sides_[1])}; }

  // Cuts the columns into stretches, which `copy` needs.
  void find_stretches();

  // Writes one plane of the result, with `change(item)` for each item of the image that it takes.
  template <class T, class Change>
  TFS_INLINE void copy(const uint8_t* plane, ptrdiff_t y_stride, ptrdiff_t x_stride, const T* fills,
                       Change change, T* out) const {
    constexpr ptrdiff_t kItem = sizeof(T);
    for (const Origin y : ys()) {
      const uint8_t* row = plane + static_cast<ptrdiff_t>(y & kPlaceBits) * y_stride;
      for (const Stretch stretch : stretches_) {
        const uint8_t* from = row + stretch.place * x_stride;
        const ptrdiff_t stride = stretch.direction * x_stride;
        if (const uint32_t entry = std::max(y >> kFillShift, stretch.entry)) {
          std::fill_n(out, stretch.length, fills[entry - kFirstFill]);
        } else if (stride == kItem) {  // With a constant stride, the compiler uses vectors.
          copy_items(from, kItem, stretch.length, change, out);
        } else if (stride == -kItem) {
          copy_items(from, -kItem, stretch.length, change, out);
        } else if (kItem == 1 && stride == 3) {  // One channel of an array in NumPy's layout.
          copy_items(from, 3, stretch.length, change, out);
        } else if (kItem == 1 && stride == 4) {  // One channel of `Pixel`s.
          copy_items(from, 4, stretch.length, change, out);
        } else if (kItem == 1 && stride == -4) {
          std::reverse(out, copy_items(from + (stretch.length - 1) * stride, 4, stretch.length,
                                       change, out));
        } else {
          copy_items(from, stride, stretch.length, change, out);
        }
        out += stretch.length;
      }
    }
  }

  // Paints the erased rectangles over one plane of the result.
  template <class T>
  TFS_INLINE void paint_erasings(const T* fills, T* out) const {
    const Span<const Origin> rows = ys(), columns = xs();
    for (size_t i = erasings_.size(); i-- > 0;) {
      const uint32_t mark = kFirstMark << i;
      const T value = fills[erasings_[i]];
      for (size_t y = 0; y < rows.size; ++y) {
        if (!(rows[y] & mark)) continue;
        T* row = out + y * columns.size;
        for (size_t x = 0; x < columns.size; ++x) row[x] = columns[x] & mark ? value : row[x];
      }
    }
  }

 private:
  // Columns with one fill, or whose places go on in one direction.
  struct Stretch {
    int32_t length, place, direction;
    uint32_t entry;
  };

  template <class T, class Change>
  static TFS_INLINE T* copy_items(const uint8_t* from, ptrdiff_t stride, ptrdiff_t count,
                                  Change change, T* __restrict out) {
    for (ptrdiff_t i = 0; i < count; ++i) {
      T item;
      std::memcpy(&item, from + i * stride, sizeof item);
      out[i] = change(item);
    }
    return out + count;
  }

  Sides sides_{};
  std::vector<Origin> origins_;
  std::vector<uint32_t> erasings_;  // The fill of each, from the last to the first.
  std::vector<Stretch> stretches_;
};

}  // namespace tfs::images
