// A step draws its parameters from the image's size alone, and adds operations to a plan. The
// pixels are touched only later, when the plan is rendered.
#pragma once

#include <exception>
#include <functional>
#include <variant>
#include <vector>

#include "draws.h"
#include "pixels.h"

namespace tfs::images {

// Thrown for an image that must go through the real steps, such as one for which they raise.
struct NotNative : std::exception {
  const char* what() const noexcept override { return "the real steps must take this image"; }
};

inline void refuse_unless(bool condition) {
  if (!condition) throw NotNative{};
}

constexpr int32_t kMaxSide = 0xFFFF;

// Returns a size that the kernels can take. Pillow warns of larger images, or refuses them.
inline Sides checked_sides(double height, double width) {
  refuse_unless(height >= 1 && height <= kMaxSide && width >= 1 && width <= kMaxSide &&
                height * width <= 1 << 26);
  return {static_cast<int32_t>(height), static_cast<int32_t>(width)};
}

enum class Padding { kConstant, kEdge, kReflect, kSymmetric };
enum class Filter { kNearest, kBilinear, kBicubic, kLanczos };
enum class Adjustment {
  kBrightness,
  kContrast,
  kSaturation,
  kHue,
  kSharpness,
  kGrayscale,
  kSolarize,
  kPosterize,
  kInvert,
  kAutocontrast,
  kEqualize,
};

// The moves, which copy whole rows and columns. A `fill` is the number of one of the chain's fills.
struct Pad {
  Sides first;  // Where the image lies in the result.
  Padding mode;
  uint32_t fill;
};
struct Crop {
  Sides first;
};
struct Flip {
  size_t axis;
};
struct Erase {
  Box box;
  uint32_t fill;
};

// The operations that compute new pixels.
struct Resize {
  Filter filter;
  bool height_first;  // Whether the vertical pass precedes the horizontal one.
  Box window;         // The part of the result that later operations read.
};
struct Warp {
  std::array<double, 6> matrix;  // From (x, y, 1) in the result to x, and then y, in the image.
  Filter filter;
  Pixel fill;
};
struct Adjust {
  Adjustment kind;
  double amount;
};

struct Operation {
  Sides before, after;
  std::variant<Pad, Crop, Flip, Erase, Resize, Warp, Adjust> what;

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&what);
  }
  bool is_move() const { return as<Crop>() || as<Flip>() || as<Pad>() || as<Erase>(); }
};

// Collects the operations of one image, at the end of a list that a whole batch may share.
class Plan {
 public:
  Plan(Sides sides, std::vector<Operation>& operations) : sides_(sides), operations_(operations) {}

  // The image's size after the operations so far.
  Sides sides() const { return sides_; }

  template <class Kind>
  void add(const Kind& what, Sides after) {
    operations_.push_back({sides_, after, what});
    sides_ = after;
  }

 private:
  Sides sides_;
  std::vector<Operation>& operations_;
};

struct Step {
  std::function<void(Draws&, Plan&)> draw;
};

}  // namespace tfs::images
