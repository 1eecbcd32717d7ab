#include "colour.h"

#include <numeric>

namespace tfs::images {
namespace {

void require_amount(Adjustment kind, double amount) {
  require(std::abs(amount) <= 1e6, "an adjustment is too strong");
  require(kind != Adjustment::kHue || std::abs(amount) <= 0.5, "a hue turns by at most 0.5");
  require(kind != Adjustment::kPosterize || (amount >= 1 && amount <= 8), "bits must be 1 to 8");
}

// Calls body(pixels, offset, count) for each row, or once for all if there are no gaps between
// them. `offset` counts the pixels of the rows before.
template <class Body>
TFS_INLINE void for_rows(Image image, Body body) {
  const bool has_gaps = image.stride != image.sides[1];
  const size_t count = has_gaps ? static_cast<size_t>(image.sides[1]) : area_of(image.sides);
  for (size_t y = 0; y < (has_gaps ? static_cast<size_t>(image.sides[0]) : 1); ++y) {
    body(image.row(static_cast<ptrdiff_t>(y)), y * count, count);
  }
}

template <class Change>
TFS_INLINE void change_pixels(Image in, Image out, Change change) {
  for_rows(in, [&](const Pixel* __restrict from, size_t offset, size_t count) TFS_INLINE_LAMBDA {
    Pixel* __restrict to = out.data + offset;
    for (size_t i = 0; i < count; ++i) to[i] = change(from[i]);
  });
}

// Returns the pixel with `value(channel)` in each channel.
template <class Value>
TFS_INLINE Pixel by_channel(Value value) {
  return pixel_of(value(0), value(1), value(2));
}

// The luma of ITU-R 601, with 16-bit weights.
TFS_INLINE int32_t luma_of(Pixel pixel) {
  return (19595 * channel_of(pixel, 0) + 38470 * channel_of(pixel, 1) +
          7471 * channel_of(pixel, 2) + 0x8000) >>
         16;
}

// Goes from `plain` towards `value`, and beyond it if the factor exceeds 1.
TFS_INLINE int32_t blended(int32_t plain, int32_t value, float factor) {
  const float mixed = static_cast<float>(plain) + factor * static_cast<float>(value - plain);
  return clamped_to_byte(static_cast<int32_t>(mixed));
}

TFS_INLINE Pixel blended_with_grey(int32_t grey, Pixel pixel, float factor) {
  return by_channel([&](int c)
                        TFS_INLINE_LAMBDA { return blended(grey, channel_of(pixel, c), factor); });
}

TFS_INLINE int32_t mean_luma(Image image) {
  uint64_t sum = 0;
  for_rows(image, [&](const Pixel* pixels, size_t, size_t count) TFS_INLINE_LAMBDA {
    constexpr size_t kPiece = 1 << 16;  // The sum of so many fits into 32 bits, which is faster.
    for (size_t first = 0; first < count; first += kPiece) {
      const size_t end = std::min(count, first + kPiece);
      int32_t part = 0;
      for (size_t i = first; i < end; ++i) part += luma_of(pixels[i]);
      sum += static_cast<uint64_t>(part);
    }
  });
  return static_cast<int32_t>(static_cast<double>(sum) / static_cast<double>(area_of(image.sides)) +
                              0.5);
}

// Converts to hue, saturation and value in bytes. Each float and each double here rounds where
// Pillow's does, which decides the colours whose exact hue is a whole number.
TFS_INLINE Pixel to_hsv(Pixel pixel) {
  const int32_t red = channel_of(pixel, 0), green = channel_of(pixel, 1),
                blue = channel_of(pixel, 2);
  const int32_t most = std::max(red, std::max(green, blue));
  const int32_t chroma = most - std::min(red, std::min(green, blue));
  // The hue lies within a sixth of the circle from the strongest primary, towards one of the
  // others.
  const int32_t primary = red == most ? 0 : green == most ? 2 : 4;
  const int32_t ahead = red == most ? green : green == most ? blue : red;
  const int32_t behind = red == most ? blue : green == most ? red : green;
  const auto range = static_cast<float>(std::max(chroma, 1));
  const double forwards = static_cast<float>(most - behind) / range;
  const double backwards = static_cast<float>(most - ahead) / range;
  const auto sixths = static_cast<float>(primary + forwards - backwards);
  const int32_t wraps = (red == most) & (ahead < behind);
  const auto turn = static_cast<float>(sixths * (1.0 / 6) + wraps);
  const float saturation = static_cast<float>(chroma) / static_cast<float>(std::max(most, 1));
  return pixel_of(static_cast<int32_t>(turn * 255.0), static_cast<int32_t>(saturation * 255.0),
                  most);
}

TFS_INLINE Pixel from_hsv(int32_t hue, int32_t saturation_byte, int32_t value) {
  const int32_t sector = (6 * hue + 1) * 257 >> 16;  // 6 * hue / 255
  const float within = static_cast<float>(6 * hue - 255 * sector) / 255;
  const float saturation = static_cast<float>(saturation_byte) / 255;
  // One channel has the value, one is the lowest, and the third falls or rises across the sector.
  const double falling = saturation * within, rising = saturation * (1.0 - within);
  const int32_t falls = static_cast<int32_t>(value * (1 - falling) + 0.5);
  const int32_t rises = static_cast<int32_t>(value * (1 - rising) + 0.5);
  const int32_t lowest = (value * (255 - saturation_byte) + 128) * 257 >> 16;
  const auto level = [&](int32_t primary) TFS_INLINE_LAMBDA {
    const int32_t past = sector - primary + (sector < primary ? 6 : 0);
    int32_t level = value;
    level = past == 1 ? falls : level;
    level = (past | 1) == 3 ? lowest : level;
    return past == 4 ? rises : level;
  };
  return pixel_of(level(0), level(2), level(4));
}

TFS_INLINE void turn_hue(Image in, Image out, double turn) {
  const auto shift = static_cast<int32_t>(turn * 255);
  change_pixels(in, out, [](Pixel pixel) TFS_INLINE_LAMBDA { return to_hsv(pixel); });
  for (size_t i = 0, count = area_of(out.sides); i < count; ++i) {
    const Pixel hsv = out.data[i];
    out.data[i] =
        from_hsv((channel_of(hsv, 0) + shift) & 255, channel_of(hsv, 1), channel_of(hsv, 2));
  }
}

// Blends with a smoothed image, in which a pixel weighs 5 and each of its neighbours 1. The
// outermost pixels stay as they are.
TFS_INLINE void sharpen(Image in, Image out, float factor) {
  const auto [height, width] = in.sides;
  for (int32_t y = 0; y < height; ++y) {
    const Pixel* __restrict row = in.row(y);
    Pixel* __restrict to = out.row(y);
    std::copy_n(row, width, to);
    if (y == 0 || y == height - 1) continue;
    const Pixel* __restrict above = in.row(y - 1), * __restrict below = in.row(y + 1);
    for (ptrdiff_t x = 1; x < width - 1; ++x) {
      // Red and blue are summed side by side in one word.
      const auto sum = [&](Pixel mask) TFS_INLINE_LAMBDA {
        const auto column = [&](ptrdiff_t at) TFS_INLINE_LAMBDA {
          return (above[at] & mask) + (row[at] & mask) + (below[at] & mask);
        };
        return column(x - 1) + column(x) + column(x + 1) + 4 * (row[x] & mask);
      };
      const Pixel red_and_blue = sum(0xFF00FF);
      const Pixel sums[] = {red_and_blue & 0xFFFF, sum(0xFF00) >> 8, red_and_blue >> 16};
      to[x] = by_channel([&](int c) TFS_INLINE_LAMBDA {
        const auto smooth = static_cast<int32_t>((sums[c] + 6) * 5042 >> 16);  // Divides by 13.
        return blended(smooth, channel_of(row[x], c), factor);
      });
    }
  }
}

// Stretches each channel so that it reaches from 0 to 255.
TFS_INLINE void stretch_contrast(Image in, Image out) {
  double scale[3], offset[3];
  for (int c = 0; c < 3; ++c) {
    int32_t least = 255, most = 0;
    for_rows(in, [&](const Pixel* pixels, size_t, size_t count) TFS_INLINE_LAMBDA {
      for (size_t i = 0; i < count; ++i) {
        least = std::min(least, channel_of(pixels[i], c));
        most = std::max(most, channel_of(pixels[i], c));
      }
    });
    scale[c] = most > least ? 255.0 / (most - least) : 1;
    offset[c] = most > least ? -least * scale[c] : 0;
  }
  change_pixels(in, out, [&](Pixel pixel) TFS_INLINE_LAMBDA {
    return by_channel([&](int c) TFS_INLINE_LAMBDA {
      return clamped_to_byte(static_cast<int32_t>(channel_of(pixel, c) * scale[c] + offset[c]));
    });
  });
}

// Maps each value of a channel to the share of the pixels that are darker.
void equalize(Image in, Image out) {
  uint32_t tables[3][256] = {};
  for_rows(in, [&](const Pixel* pixels, size_t, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      const Pixel pixel = pixels[i];
      for (int c = 0; c < 3; ++c) ++tables[c][channel_of(pixel, c)];
    }
  });
  for (auto& table : tables) {
    size_t brightest = 255;
    while (brightest > 0 && table[brightest] == 0) --brightest;
    const auto per_level = static_cast<uint32_t>((area_of(in.sides) - table[brightest]) / 255);
    if (per_level == 0) {
      std::iota(table, table + 256, 0);
      continue;
    }
    const double reciprocal = 1.0 / per_level;
    uint32_t darker = per_level / 2;
    for (uint32_t& entry : table) {
      const uint32_t count = entry;
      entry = std::min(static_cast<uint32_t>((darker + 0.5) * reciprocal), 255u);
      darker += count;
    }
  }
  change_pixels(in, out, [&](Pixel pixel) {
    return by_channel([&](int c) { return static_cast<int32_t>(tables[c][channel_of(pixel, c)]); });
  });
}

TFS_INLINE void adjust_pixels(Adjust adjust, Image in, Image out) {
  const auto factor = static_cast<float>(adjust.amount);
  switch (adjust.kind) {
    case Adjustment::kBrightness:
    case Adjustment::kContrast: {
      const int32_t grey = adjust.kind == Adjustment::kContrast ? mean_luma(in) : 0;
      return change_pixels(in, out, [=](Pixel pixel) TFS_INLINE_LAMBDA {
        return blended_with_grey(grey, pixel, factor);
      });
    }
    case Adjustment::kSaturation:
      return change_pixels(in, out, [=](Pixel pixel) TFS_INLINE_LAMBDA {
        return blended_with_grey(luma_of(pixel), pixel, factor);
      });
    case Adjustment::kHue:
      return turn_hue(in, out, adjust.amount);
    case Adjustment::kSharpness:
      return sharpen(in, out, factor);
    case Adjustment::kGrayscale:
      return change_pixels(in, out, [](Pixel pixel) TFS_INLINE_LAMBDA {
        return static_cast<Pixel>(luma_of(pixel) * 0x010101);
      });
    case Adjustment::kSolarize: {
      const auto threshold = static_cast<int32_t>(std::ceil(adjust.amount));
      return change_pixels(in, out, [=](Pixel pixel) TFS_INLINE_LAMBDA {
        return pixel ^ by_channel([&](int c) TFS_INLINE_LAMBDA {
                 return channel_of(pixel, c) < threshold ? 0 : 255;
               });
      });
    }
    case Adjustment::kPosterize: {
      const Pixel kept = (0xFF00u >> static_cast<int>(adjust.amount) & 255) * 0x010101;
      return change_pixels(in, out, [=](Pixel pixel) TFS_INLINE_LAMBDA { return pixel & kept; });
    }
    case Adjustment::kInvert:
      return change_pixels(in, out, [](Pixel pixel) TFS_INLINE_LAMBDA { return ~pixel; });
    case Adjustment::kAutocontrast:
      return stretch_contrast(in, out);
    case Adjustment::kEqualize:
      return equalize(in, out);
  }
}

}  // namespace

Step adjust(Adjustment kind, double amount) {
  require_amount(kind, amount);
  return {[=](Draws&, Plan& plan) { plan.add(Adjust{kind, amount}, plan.sides()); }};
}

Step color_jitter(std::array<std::optional<Bounds>, 4> bounds) {
  static constexpr Adjustment kKinds[] = {Adjustment::kBrightness, Adjustment::kContrast,
                                          Adjustment::kSaturation, Adjustment::kHue};
  for (size_t i = 0; i < 4; ++i) {
    for (const double bound : bounds[i].value_or(Bounds{})) require_amount(kKinds[i], bound);
  }
  return {[=](Draws& draws, Plan& plan) {
    size_t order[] = {0, 1, 2, 3};  // It is shuffled as by torch.randperm.
    for (int32_t i = 0; i < 3; ++i) std::swap(order[i], order[i + draws.below(4 - i)]);
    double amounts[4] = {};
    for (size_t i = 0; i < 4; ++i) {
      if (bounds[i]) amounts[i] = draws.uniform(*bounds[i]);
    }
    for (const size_t i : order) {
      if (bounds[i]) plan.add(Adjust{kKinds[i], amounts[i]}, plan.sides());
    }
  }};
}

void apply(const Adjust& adjust, Image in, Image out) { run_simd<adjust_pixels>(adjust, in, out); }

}  // namespace tfs::images
