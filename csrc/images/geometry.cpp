#include "geometry.h"

namespace tfs::images {
namespace {

using Matrix = std::array<double, 6>;

double radians(double degrees) { return degrees * (3.141592653589793 / 180); }

Point middle_of(Sides sides) { return {sides[1] / 2.0, sides[0] / 2.0}; }

Point mapped(const Matrix& m, Point point) {
  return {m[0] * point[0] + m[1] * point[1] + m[2], m[3] * point[0] + m[4] * point[1] + m[5]};
}

std::array<Point, 4> mapped_corners(const Matrix& matrix, Sides sides) {
  const double height = sides[0], width = sides[1];
  return {mapped(matrix, {0, 0}), mapped(matrix, {width, 0}), mapped(matrix, {0, height}),
          mapped(matrix, {width, height})};
}

// Completes a linear map so that it takes `from` to `to`.
Matrix anchored(Matrix matrix, Point from, Point to) {
  const Point moved = mapped(matrix, {-from[0], -from[1]});
  matrix[2] = moved[0] + to[0];
  matrix[5] = moved[1] + to[1];
  return matrix;
}

void add_warp(Plan& plan, const Matrix& matrix, Sampling sampling, Sides after) {
  // The kernel keeps coordinates in 16.16 fixed point, as Pillow does within this range.
  const auto fits = [](double value) { return std::abs(value) < 16000; };
  for (const Point corner : mapped_corners(matrix, after)) {
    refuse_unless(fits(corner[0]) && fits(corner[1]));
  }
  refuse_unless(sampling.filter != Filter::kLanczos);
  plan.add(Warp{matrix, sampling.filter, sampling.fill}, after);
}

// Python's round(value, 15), for a sine or a cosine.
double rounded_to_15_digits(double value) {
  const double scaled = value * 1e15, lost = std::fma(value, 1e15, -scaled);
  const bool is_false_tie = scaled - std::floor(scaled) == 0.5 && lost != 0;
  return (is_false_tie ? scaled + std::copysign(0.5, lost) : std::nearbyint(scaled)) / 1e15;
}

void add_rotation(Plan& plan, double degrees, bool expand, std::optional<Point> center,
                  Sampling sampling) {
  degrees = std::fmod(degrees, 360);
  if (degrees < 0) degrees += 360;
  const double cosine = rounded_to_15_digits(std::cos(-radians(degrees)));
  const double sine = rounded_to_15_digits(std::sin(-radians(degrees)));
  const Sides sides = plan.sides();
  const Point pivot = center.value_or(middle_of(sides));
  Matrix matrix = anchored({cosine, sine, 0, -sine, cosine, 0}, pivot, pivot);
  if (!expand) return add_warp(plan, matrix, sampling, sides);

  const auto corners = mapped_corners(matrix, sides);
  const auto extent = [&](size_t i) {
    const auto [least, most] =
        std::minmax({corners[0][i], corners[1][i], corners[2][i], corners[3][i]});
    return std::ceil(most) - std::floor(least);
  };
  const bool is_transposed = !center && (degrees == 90 || degrees == 270);
  const Sides after =
      is_transposed ? Sides{sides[1], sides[0]} : checked_sides(extent(1), extent(0));
  const Point corner = mapped(matrix, {(sides[1] - after[1]) / 2.0, (sides[0] - after[0]) / 2.0});
  matrix[2] = corner[0];
  matrix[5] = corner[1];
  add_warp(plan, matrix, sampling, after);
}

struct Affine {
  double angle = 0;
  Point shift{};
  double scale = 1;
  Point shear{};
  std::optional<Point> center;
};

// The image is sheared, rotated and scaled about the center, and then shifted. A warp needs the
// inverse of that map. Shearing and rotating keep areas, so their inverse is their adjugate.
void add_affine(Plan& plan, const Affine& affine, Sampling sampling) {
  const double angle = radians(affine.angle);
  const double slope = std::tan(radians(affine.shear[0])), tilt = radians(affine.shear[1]);
  const double cosine = std::cos(angle - tilt), sine = std::sin(angle - tilt);
  const double shortening = std::cos(tilt);
  const double x_by_x = cosine / shortening, y_by_x = sine / shortening;
  const double x_by_y =
      -(sampling.is_v2 ? x_by_x * slope : cosine * slope / shortening) - std::sin(angle);
  const double y_by_y =
      -(sampling.is_v2 ? y_by_x * slope : sine * slope / shortening) + std::cos(angle);
  Matrix inverse{y_by_y, -x_by_y, 0, -y_by_x, x_by_x, 0};
  for (double& entry : inverse) entry /= affine.scale;
  const Point pivot = affine.center.value_or(middle_of(plan.sides()));
  const Point shifted{pivot[0] + affine.shift[0], pivot[1] + affine.shift[1]};
  if (sampling.is_v2) {
    inverse[2] = pivot[0] - inverse[0] * shifted[0] - inverse[1] * shifted[1];
    inverse[5] = pivot[1] - inverse[3] * shifted[0] - inverse[4] * shifted[1];
  } else {
    inverse = anchored(inverse, shifted, pivot);
  }
  add_warp(plan, inverse, sampling, plan.sides());
}

// The nearest pixel where rows stay rows. Pillow adds up the coordinates step by step, and so must
// this, since the rounding errors decide between two equally near pixels.
void scale_nearest(const Warp& warp, Image in, Image out) {
  const Matrix& m = warp.matrix;
  const auto place = [](double at, int32_t side) {
    return at >= 0 && at < side ? static_cast<int32_t>(at) : -1;
  };
  std::vector<int32_t> columns(static_cast<size_t>(out.sides[1]));
  double x = m[2] + m[0] * 0.5, y = m[5] + m[4] * 0.5;
  for (int32_t& column : columns) {
    column = place(x, in.sides[1]);
    x += m[0];
  }
  const Pixel fill = warp.fill;
  for (int32_t i = 0; i < out.sides[0]; ++i, y += m[4]) {
    Pixel* to = out.row(i);
    if (const int32_t row = place(y, in.sides[0]); row < 0) {
      std::fill_n(to, columns.size(), fill);
    } else {
      const Pixel* from = in.row(row);
      for (const int32_t column : columns) *to++ = column < 0 ? fill : from[column];
    }
  }
}

// The kernels below take a row in pieces of this many pixels. They find the places of a piece with
// vectors, fetch its pixels one by one, and combine those with vectors again.
constexpr int32_t kPiece = 32;

TFS_INLINE void warp_nearest(const Warp* warp, Image in, Image out) {
  const Matrix& m = warp->matrix;
  const auto fixed = [](double value) {  // Sums may wrap around past the end of a row.
    return static_cast<uint32_t>(static_cast<int32_t>(std::floor(value * 65536 + 0.5)));
  };
  const uint32_t x_by_x = fixed(m[0]), x_by_y = fixed(m[1]), y_by_x = fixed(m[3]),
                 y_by_y = fixed(m[4]);
  const uint32_t first_x = fixed(m[2] + m[0] * 0.5 + m[1] * 0.5);
  const uint32_t first_y = fixed(m[5] + m[3] * 0.5 + m[4] * 0.5);
  // A negative coordinate looks like one of 32768 or more.
  const auto height = static_cast<uint32_t>(std::min(in.sides[0], 32768));
  const auto width = static_cast<uint32_t>(std::min(in.sides[1], 32768));
  const auto stride = static_cast<uint32_t>(in.stride);
  const Pixel fill = warp->fill;
  for (uint32_t y = 0; y < static_cast<uint32_t>(out.sides[0]); ++y) {
    for (int32_t first = 0; first < out.sides[1]; first += kPiece) {
      uint32_t places[kPiece], inside[kPiece];
      for (uint32_t i = 0; i < kPiece; ++i) {
        const uint32_t x = static_cast<uint32_t>(first) + i;
        const uint32_t column = (first_x + y * x_by_y + x * x_by_x) >> 16;
        const uint32_t row = (first_y + y * y_by_y + x * y_by_x) >> 16;
        const bool is_inside = (column < width) & (row < height);
        inside[i] = is_inside ? ~0u : 0;
        places[i] = (row * stride + column) & inside[i];
      }
      Pixel* __restrict to = out.row(y) + first;
      for (int32_t i = 0, count = std::min(kPiece, out.sides[1] - first); i < count; ++i) {
        to[i] = (in.data[places[i]] & inside[i]) | (fill & ~inside[i]);
      }
    }
  }
}

// Interpolates between the two middle ones of kTaps equally spaced values.
template <int kTaps>
TFS_INLINE double interpolated(const double (&v)[kTaps], double t) {
  if constexpr (kTaps == 2) {
    return v[0] + (v[1] - v[0]) * t;
  } else {
    const double linear = -v[0] + v[2], square = 2 * (v[0] - v[1]) + v[2] - v[3];
    const double cube = -v[0] + v[1] - v[2] + v[3];
    return v[1] + t * (linear + t * (square + t * cube));
  }
}

// Bilinear with 2 taps on each axis, and bicubic with 4.
template <int kTaps>
TFS_INLINE void warp_smoothly(const Warp* warp, Image in, Image out) {
  const Matrix m = warp->matrix;
  const auto stride = static_cast<int32_t>(in.stride);
  for (int32_t y = 0; y < out.sides[0]; ++y) {
    for (int32_t first = 0; first < out.sides[1]; first += kPiece) {
      int32_t starts[2][kPiece], inside[2][kPiece];
      double fractions[2][kPiece];
      for (const size_t axis : {kRows, kColumns}) {
        const double* line = m.data() + (axis == kRows ? 3 : 0);
        const double side = in.sides[axis];
        for (int32_t i = 0; i < kPiece; ++i) {
          const double at = line[0] * (first + i + 0.5) + line[1] * (y + 0.5) + line[2];
          const double start = std::floor(at - 0.5);
          inside[axis][i] = (at >= 0) & (at < side);
          fractions[axis][i] = at - 0.5 - start;
          starts[axis][i] = static_cast<int32_t>(start) - (kTaps / 2 - 1);
        }
      }
      Pixel taps[kTaps][kTaps][kPiece], results[kPiece] = {};
      for (int row = 0; row < kTaps; ++row) {
        for (int column = 0; column < kTaps; ++column) {
          int32_t places[kPiece];
          for (int32_t i = 0; i < kPiece; ++i) {
            places[i] = std::min(std::max(starts[0][i] + row, 0), in.sides[0] - 1) * stride +
                        std::min(std::max(starts[1][i] + column, 0), in.sides[1] - 1);
          }
          for (int32_t i = 0; i < kPiece; ++i) taps[row][column][i] = in.data[places[i]];
        }
      }
      for (int c = 0; c < 3; ++c) {
        for (int32_t i = 0; i < kPiece; ++i) {
          double rows[kTaps];
          for (int row = 0; row < kTaps; ++row) {
            double values[kTaps];
            for (int k = 0; k < kTaps; ++k) values[k] = channel_of(taps[row][k][i], c);
            rows[row] = interpolated(values, fractions[kColumns][i]);
          }
          const auto value = static_cast<int32_t>(interpolated(rows, fractions[kRows][i]));
          results[i] |= static_cast<Pixel>(clamped_to_byte(value)) << 8 * c;
        }
      }
      const Pixel fill = warp->fill;
      for (int32_t i = 0; i < kPiece; ++i)
        results[i] = inside[0][i] & inside[1][i] ? results[i] : fill;
      std::copy_n(results, std::min(kPiece, out.sides[1] - first), out.row(y) + first);
    }
  }
}

}  // namespace

Step rotate(double angle, Sampling sampling) {
  return {[=](Draws&, Plan& plan) { add_rotation(plan, angle, false, {}, sampling); }};
}

Step random_rotation(Bounds angle, bool expand, std::optional<Point> center, Sampling sampling) {
  return {[=](Draws& draws, Plan& plan) {
    add_rotation(plan, draws.uniform(angle), expand, center, sampling);
  }};
}

Step shear(Point angles, Sampling sampling) {
  Affine affine;
  affine.shear = angles;
  affine.center = Point{0, 0};
  return {[=](Draws&, Plan& plan) { add_affine(plan, affine, sampling); }};
}

Step translate(Point offset, bool is_share, Sampling sampling) {
  return {[=](Draws&, Plan& plan) {
    Affine affine;
    for (const size_t i : {0, 1}) {
      const double pixels = is_share ? offset[i] * plan.sides()[1 - i] : offset[i];
      // torch computes a share in floats, so only it knows the side of a whole number it falls on.
      const bool is_close_call =
          std::abs(pixels - std::nearbyint(pixels)) < 1e-6 * std::abs(pixels);
      refuse_unless(!(is_share && is_close_call));
      affine.shift[i] = std::trunc(pixels);
    }
    add_affine(plan, affine, sampling);
  }};
}

Step random_affine(Bounds angle, std::optional<Point> shifts, std::optional<Bounds> scale,
                   std::vector<Bounds> shears, std::optional<Point> center, Sampling sampling) {
  require(shears.size() <= 2, "there are shears for x and y only");
  return {[=](Draws& draws, Plan& plan) {
    Affine affine;
    affine.center = center;
    affine.angle = draws.uniform(angle);
    for (size_t i = 0; shifts && i < 2; ++i) {
      const double most = (*shifts)[i] * plan.sides()[1 - i];
      affine.shift[i] = std::nearbyint(draws.uniform({-most, most}));
    }
    if (scale) affine.scale = draws.uniform(*scale);
    refuse_unless(affine.scale > 0);
    for (size_t i = 0; i < shears.size(); ++i) affine.shear[i] = draws.uniform(shears[i]);
    add_affine(plan, affine, sampling);
  }};
}

void apply(const Warp& warp, Image in, Image out) {
  if (warp.filter == Filter::kBilinear) return run_simd<warp_smoothly<2>>(&warp, in, out);
  if (warp.filter == Filter::kBicubic) return run_simd<warp_smoothly<4>>(&warp, in, out);
  if (warp.matrix[1] == 0 && warp.matrix[3] == 0) return scale_nearest(warp, in, out);
  run_simd<warp_nearest>(&warp, in, out);
}

}  // namespace tfs::images
