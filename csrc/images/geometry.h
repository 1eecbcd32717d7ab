// Rotations and other affine maps, with the pixels of Pillow's Image.transform.
#pragma once

#include "plan.h"

namespace tfs::images {

// x and y, in the order in which torchvision takes them.
using Point = std::array<double, 2>;

// How the pixels of the result are found: by which filter, and what lies outside the image.
struct Sampling {
  Filter filter;
  Pixel fill;
  bool is_v2;  // The two versions of torchvision round an affine map differently.
};

// Angles are in degrees. Without a `center`, the map is about the middle of the image.
Step rotate(double angle, Sampling sampling);
Step random_rotation(Bounds angle, bool expand, std::optional<Point> center, Sampling sampling);
// Shears about the top left corner.
Step shear(Point angles, Sampling sampling);
// Moves by whole pixels: the integer part of `offset`, or of that share of the image's size.
Step translate(Point offset, bool is_share, Sampling sampling);
// `shifts` are the greatest shares of the size to move by. `shears` has bounds for x, or also for
// y.
Step random_affine(Bounds angle, std::optional<Point> shifts, std::optional<Bounds> scale,
                   std::vector<Bounds> shears, std::optional<Point> center, Sampling sampling);

void apply(const Warp& warp, Image in, Image out);

}  // namespace tfs::images
