#include "resizing.h"

#include "transpose.h"

namespace tfs::images {
namespace {

using Taps = Resizer::Taps;
constexpr int kWeightBits = 22;

void add_resize(Plan& plan, Sides size, Resampling resampling) {
  const auto [height, width] = plan.sides();
  if (size == plan.sides()) return;
  if (resampling.filter == Filter::kNearest) {
    const double x_step = static_cast<double>(width) / size[1];
    const double y_step = static_cast<double>(height) / size[0];
    return plan.add(Warp{{x_step, 0, 0, 0, y_step, 0}, Filter::kNearest, 0}, size);
  }
  // The versions before 13 differ among themselves on such thin images.
  refuse_unless(resampling.may_start_vertically || height <= 100 * width);
  const int32_t rows_lost = height - size[0], columns_lost = width - size[1];
  const bool height_first =
      resampling.may_start_vertically && rows_lost > 0 && rows_lost > 2 * columns_lost;
  checked_sides(height_first ? size[0] : height, height_first ? width : size[1]);
  plan.add(Resize{resampling.filter, height_first, {{}, size}}, size);
}

// Returns the largest box in the middle whose width over its height lies within `ratio`.
Box central_box(Sides sides, Bounds ratio) {
  const auto [narrowest, widest] = std::minmax(ratio[0], ratio[1]);
  double height = sides[0], width = sides[1];
  if (width / height < narrowest) {
    height = std::nearbyint(width / narrowest);
  } else if (width / height > widest) {
    width = std::nearbyint(height * widest);
  }
  refuse_unless(height <= sides[0] && width <= sides[1]);
  const Sides kept = checked_sides(height, width);
  return {{(sides[0] - kept[0]) / 2, (sides[1] - kept[1]) / 2}, kept};
}

Box random_box(Draws& draws, Sides sides, Bounds share, Bounds ratio, Bounds log_ratio) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    const auto [width, height] =
        draw_rectangle(draws, static_cast<double>(area_of(sides)), share, log_ratio);
    if (!(width > 0 && width <= sides[1] && height > 0 && height <= sides[0])) continue;
    const Sides kept = checked_sides(height, width);
    const int32_t top = draws.below(sides[0] - kept[0] + 1);
    return {{top, draws.below(sides[1] - kept[1] + 1)}, kept};
  }
  return central_box(sides, ratio);
}

double sinc(double x) {
  const double angle = x * 3.141592653589793;
  return x == 0 ? 1 : std::sin(angle) / angle;
}

double weight_at(Filter filter, double offset) {
  const double x = std::abs(offset);
  if (filter == Filter::kBilinear) return x < 1 ? 1 - x : 0;
  if (filter == Filter::kLanczos) return offset >= -3 && offset < 3 ? sinc(x) * sinc(x / 3) : 0;
  // Keys' cubic with a = -0.5.
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// The filter of one pass, laid over a line of `before` pixels that becomes one of `after`.
class Footprint {
 public:
  Footprint(Filter filter, int32_t before, int32_t after)
      : before_(before), scale_(static_cast<double>(before) / after) {
    const double radius = filter == Filter::kBilinear ? 1 : filter == Filter::kBicubic ? 2 : 3;
    radius_ = radius * widening();
  }

  double widening() const { return std::max(scale_, 1.0); }

  // These take a place in the result, and return one in the image.
  double center(int32_t place) const { return (place + 0.5) * scale_; }
  int32_t first(int32_t place) const {
    return std::max(0, static_cast<int32_t>(center(place) - radius_ + 0.5));
  }
  int32_t end(int32_t place) const {
    return std::min(before_, static_cast<int32_t>(center(place) + radius_ + 0.5));
  }

 private:
  int32_t before_;
  double scale_, radius_;
};

// Fills `taps` for `count` places from `first` on. Their `firsts` count from the first pixel read.
void find_taps(Filter filter, int32_t before, int32_t after, int32_t first, int32_t count,
               Taps& taps) {
  const std::array<int32_t, 5> wanted{static_cast<int32_t>(filter), before, after, first, count};
  if (taps.made_for == wanted) return;  // Many datasets have images of one size.
  taps.made_for = {};
  const Footprint footprint(filter, before, after);
  taps.count = 1;
  for (int32_t place = first; place < first + count; ++place) {
    taps.count = std::max(taps.count, footprint.end(place) - footprint.first(place));
  }
  // Each weight is rounded, so very many can add up to more than 1 even if none is negative.
  taps.may_overshoot = filter != Filter::kBilinear || taps.count > 4096;
  taps.firsts.resize(static_cast<size_t>(count));
  taps.weights.assign(taps.firsts.size() * taps.count, 0);
  std::vector<double> exact(static_cast<size_t>(taps.count));
  const double narrowing = 1 / footprint.widening();
  const int32_t first_read = footprint.first(first), end_read = footprint.end(first + count - 1);
  for (int32_t i = 0; i < count; ++i) {
    const int32_t start = footprint.first(first + i), length = footprint.end(first + i) - start;
    const double center = footprint.center(first + i);
    double sum = 0;
    for (int32_t k = 0; k < length; ++k) {
      sum += exact[k] = weight_at(filter, (start + k - center + 0.5) * narrowing);
    }
    // Pixels with a weight of 0 fill up the count. They follow the others, except at the end.
    const int32_t early_start = std::min(start, end_read - taps.count);
    int32_t* weights = &taps.weights[static_cast<size_t>(i) * taps.count + (start - early_start)];
    for (int32_t k = 0; k < length; ++k) {
      const double weight = (sum == 0 ? exact[k] : exact[k] / sum) * (1 << kWeightBits);
      weights[k] = static_cast<int32_t>(weight + std::copysign(0.5, weight));
    }
    taps.firsts[i] = early_start - first_read;
  }
  taps.made_for = wanted;
}

// Writes kLanes pixels side by side, each the weighted sum of `count` pixels below one another.
template <int kLanes, bool kClamps>
TFS_INLINE void weigh(const Pixel* in, ptrdiff_t stride, const int32_t* weights, int32_t count,
                      Pixel* __restrict out) {
  uint32_t sums[3][kLanes];
  TFS_VECTOR_LOOP
  for (int i = 0; i < kLanes; ++i) sums[0][i] = sums[1][i] = sums[2][i] = 1 << (kWeightBits - 1);
  for (int32_t k = 0; k < count; ++k) {
    const Pixel* row = in + k * stride;
    const auto weight = static_cast<uint32_t>(weights[k]);
    TFS_VECTOR_LOOP
    for (int i = 0; i < kLanes; ++i) {
      for (int c = 0; c < 3; ++c)
        sums[c][i] += static_cast<uint32_t>(channel_of(row[i], c)) * weight;
    }
  }
  TFS_VECTOR_LOOP
  for (int i = 0; i < kLanes; ++i) {
    const auto in_place = [&](int c) TFS_INLINE_LAMBDA {
      if (!kClamps) return sums[c][i] >> (kWeightBits - 8 * c) & 255u << 8 * c;
      const int32_t byte = clamped_to_byte(static_cast<int32_t>(sums[c][i]) >> kWeightBits);
      return static_cast<Pixel>(byte) << 8 * c;
    };
    out[i] = in_place(0) | in_place(1) | in_place(2);
  }
}

constexpr int kLanes = 16;

// `ahead` is the strip of the image that the next call will need. It is fetched meanwhile.
// `kCount` is the number of taps if it is known when compiling, and else 0.
template <bool kClamps, int kCount>
TFS_INLINE void weigh_rows(const Taps* taps, Image in, Image out, Image ahead) {
  const int32_t width = out.sides[1], count = kCount ? kCount : taps->count;
  const int32_t num_lines = (ahead.sides[1] + kLanes - 1) / kLanes * kLanes;
  const int32_t lines_per_row = (num_lines + out.sides[0] - 1) / out.sides[0];
  for (int32_t y = 0, line = 0; y < out.sides[0]; ++y) {
    for (const int32_t end = std::min(line + lines_per_row, num_lines); line < end; ++line) {
      prefetch(ahead.data,
               static_cast<uint64_t>(line % kLanes * ahead.stride + line / kLanes * kLanes));
    }
    const Pixel* from = in.row(taps->firsts[y]);
    const int32_t* weights = &taps->weights[static_cast<size_t>(y) * count];
    Pixel* to = out.row(y);
    for (int32_t x = 0; width < kLanes && x < width; ++x) {
      weigh<1, true>(from + x, in.stride, weights, count, to + x);
    }
    for (int32_t next = 0; width >= kLanes && next < width; next += kLanes) {
      const int32_t x = std::min(next, width - kLanes);  // The last vector may overlap.
      // The rows of an image that is no strip are fetched a few rows before they are needed.
      if (num_lines == 0) prefetch(from, static_cast<uint64_t>((count + 2) * in.stride + x));
      weigh<kLanes, kClamps>(from + x, in.stride, weights, count, to + x);
    }
  }
}

void vertical_pass(const Taps& taps, Image in, Image out, Image ahead = {}) {
  if (taps.may_overshoot) return run_simd<weigh_rows<true, 0>>(&taps, in, out, ahead);
  if (taps.count == 2) return run_simd<weigh_rows<false, 2>>(&taps, in, out, ahead);
  if (taps.count == 3) return run_simd<weigh_rows<false, 3>>(&taps, in, out, ahead);
  if (taps.count == 4) return run_simd<weigh_rows<false, 4>>(&taps, in, out, ahead);
  run_simd<weigh_rows<false, 0>>(&taps, in, out, ahead);
}

// Turns each strip of rows on its side, so that this pass too is a vertical one of whole vectors.
void horizontal_pass(const Taps& taps, Image in, Image out, Canvas (&strips)[2]) {
  const Image turned = strips[0].image({in.sides[1], kLanes});
  const Image weighed = strips[1].image({out.sides[1], kLanes});
  const int32_t rows = std::min(kLanes, in.sides[0]);
  const auto strip_at = [&](Image image, int32_t y) {  // The last strip may overlap.
    return image.part({{std::min(y, in.sides[0] - rows), 0}, {rows, image.sides[1]}});
  };
  for (int32_t y = 0; y < in.sides[0]; y += rows) {
    transpose(strip_at(in, y), turned);
    vertical_pass(taps, turned, weighed, strip_at(in, y + rows));
    transpose(weighed.part({{}, {out.sides[1], rows}}), strip_at(out, y));
  }
}

}  // namespace

Step resize(Sides size, Resampling resampling) {
  checked_sides(size[0], size[1]);
  return {[=](Draws&, Plan& plan) { add_resize(plan, size, resampling); }};
}

Step resize_shorter_side(std::optional<int32_t> shorter, std::optional<int32_t> longest,
                         Resampling resampling) {
  require(shorter || longest, "a resize needs a size");
  return {[=](Draws&, Plan& plan) {
    const auto [height, width] = plan.sides();
    double short_side = std::min(height, width), long_side = std::max(height, width);
    if (shorter) {
      long_side = std::floor(*shorter * long_side / short_side);
      short_side = *shorter;
    }
    if (longest && (!shorter || long_side > *longest)) {
      short_side = std::floor(*longest * short_side / long_side);
      long_side = *longest;
    }
    const bool is_upright = width <= height;
    add_resize(
        plan,
        is_upright ? checked_sides(long_side, short_side) : checked_sides(short_side, long_side),
        resampling);
  }};
}

Step random_resized_crop(Sides size, Bounds share, Bounds ratio, Bounds log_ratio,
                         Resampling resampling) {
  checked_sides(size[0], size[1]);
  return {[=](Draws& draws, Plan& plan) {
    const Box box = random_box(draws, plan.sides(), share, ratio, log_ratio);
    plan.add(Crop{box.first}, box.sides);
    add_resize(plan, size, resampling);
  }};
}

Box part_read(const Resize& resize, Sides before, Sides after) {
  Box part = resize.window;
  for (const size_t axis : {kRows, kColumns}) {
    if (before[axis] == after[axis]) continue;
    const Footprint footprint(resize.filter, before[axis], after[axis]);
    const int32_t end = footprint.end(part.first[axis] + part.sides[axis] - 1);
    part.first[axis] = footprint.first(part.first[axis]);
    part.sides[axis] = end - part.first[axis];
  }
  return part;
}

Image Resizer::apply(const Resize& resize, Image in, Sides after, Canvases& canvases) {
  const Sides before = in.sides;
  const Box window = resize.window;
  const size_t first_axis = resize.height_first ? kRows : kColumns;
  const size_t last_axis =
      before[1 - first_axis] != after[1 - first_axis] ? 1 - first_axis : first_axis;
  Image whole = in;
  in = in.part(part_read(resize, before, after));
  for (const size_t axis : {first_axis, 1 - first_axis}) {
    if (before[axis] == after[axis]) continue;
    Sides sides = in.sides;
    sides[axis] = window.sides[axis];
    whole = canvases.next(axis == last_axis ? after : sides);
    const Image out = axis == last_axis ? whole.part(window) : whole;
    find_taps(resize.filter, before[axis], after[axis], window.first[axis], sides[axis],
              taps_[axis]);
    if (axis == kRows) {
      vertical_pass(taps_[axis], in, out);
    } else {
      horizontal_pass(taps_[axis], in, out, strips_);
    }
    in = out;
  }
  return whole;
}

}  // namespace tfs::images
