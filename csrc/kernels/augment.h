// Pads, crops, flips, erases and converts images of bytes in one pass, with torchvision's draws.
//
// Each step but erasing moves whole rows or whole columns. So an image's steps are applied to two
// lists of coordinates, and each pixel is read once and looked up in a table of final values.
#pragma once

#include <array>
#include <vector>

#include "span.h"

namespace tfs {

// Images in any layout. The axes are image, channel, row and column.
struct Images {
  const uint8_t* data;
  std::array<size_t, 4> shape;
  std::array<ptrdiff_t, 4> strides;
};

// Height and width.
using Sides = std::array<uint32_t, 2>;

// (byte * scale[0] + byte * scale[1] - mean) / deviation
struct Formula {
  float scale[2], mean, deviation;
};

class Pipeline {
 public:
  // A step is a row of this many numbers: its kind, and then
  //   kRemap: axis, new side, table entry of the fill. It takes the next `side` items of `maps`:
  //           the old place of each new one, or ~place for the fill beside that place.
  //   kCrop:  axis, new side. It draws where the crop begins.
  //   kFlip:  axis, probability.
  //   kErase: table entry, probability, and the bounds of the area's share and of log(aspect).
  //   kHint:  mean, deviation. The next channel's table may be a normalisation with these. If that
  //           gives each entry to the bit, it is computed, which is faster than looking it up.
  static constexpr size_t kStepNumbers = 7;
  enum class Kind { kRemap, kCrop, kFlip, kErase, kHint };

  struct Step {
    Kind kind;
    Sides sides;  // After the step.
    uint32_t axis, entry;
    size_t first_place;
    float probability, share[2], log_aspect[2];
  };

  // `table` has a row for each channel: what the 256 bytes become, and then what the fills do.
  Pipeline(const Images& images, Span<const double> steps, Span<const int64_t> maps,
           const void* table, size_t num_entries, bool has_floats);

  Sides sides() const { return steps.empty() ? first_sides() : steps.back().sides; }
  Sides first_sides() const {
    return {static_cast<uint32_t>(first[0].size()), static_cast<uint32_t>(first[1].size())};
  }

  Images images;
  const void* table;
  size_t num_entries;
  std::array<std::vector<uint32_t>, 2> first;  // The origins after the steps that draw nothing yet.
  std::vector<Step> steps;                     // The others.
  std::vector<Formula> formulas;               // For all channels, or for none.
  std::vector<int32_t> places;
  uint32_t longest_side;
};

struct Sample {
  const Pipeline* pipeline;
  const uint8_t* image;
};

// Fills `out` with the samples, as channel, row and column. All pipelines must give one shape, in
// items of `item_size` bytes. Each batch draws from its seed as torch's CPU generator does.
//
// Returns the batches with an erased side that torch may round the other way, since the last bit of
// its exp and of its multiply-add depends on its build.
std::vector<size_t> augment(Span<const Sample> samples, const Groups& batches,
                            Span<const uint64_t> seeds, size_t item_size, void* out,
                            size_t max_threads);

}  // namespace tfs
