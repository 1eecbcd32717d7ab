// Resizing, with the pixels of Pillow's Image.resize.
//
// It makes a horizontal and a vertical pass, and rounds to bytes after each. A pass weighs the
// pixels under a filter that widens as the image shrinks, with weights of 22 fractional bits.
#pragma once

#include "plan.h"

namespace tfs::images {

struct Resampling {
  Filter filter;
  // Pillow 13 starts with the vertical pass if the height shrinks by more pixels than twice what
  // the width does. Earlier versions start with the horizontal one.
  bool may_start_vertically;
};

Step resize(Sides size, Resampling resampling);
// Keeps the aspect ratio. The shorter side becomes `shorter`, unless the longer would then exceed
// `longest`. Without `shorter`, the longer side becomes `longest`.
Step resize_shorter_side(std::optional<int32_t> shorter, std::optional<int32_t> longest,
                         Resampling resampling);
Step random_resized_crop(Sides size, Bounds share, Bounds ratio, Bounds log_ratio,
                         Resampling resampling);

// Returns the part of an image of the size `before` that the window of the result depends on.
Box part_read(const Resize& resize, Sides before, Sides after);

// One thread's work space for resizing.
class Resizer {
 public:
  // Returns an image of the size `after`, of which only the window has been written.
  Image apply(const Resize& resize, Image in, Sides after, Canvases& canvases);

  // For each place of the result on one axis, the pixels that it sums and their weights.
  struct Taps {
    std::array<int32_t, 5> made_for{};
    int32_t count = 0;  // The same for all places, so that no branch depends on the place.
    bool may_overshoot = false;
    std::vector<int32_t> firsts, weights;
  };

 private:
  Taps taps_[2];
  Canvas strips_[2];
};

}  // namespace tfs::images
