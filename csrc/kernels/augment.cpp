#include "augment.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>

#include "interrupt.h"
#include "look_up.h"
#include "short_job.h"
#include "simd.h"

namespace tfs {
namespace {

using Kind = Pipeline::Kind;
using Step = Pipeline::Step;

uint32_t whole_number(double number, size_t least, size_t most) {
  require(number >= static_cast<double>(least) && number <= static_cast<double>(most),
          "a step has a number outside its limits");
  return static_cast<uint32_t>(number);
}

float small_float(double number) {
  require(std::abs(number) <= 64, "a step has a number outside its limits");
  return static_cast<float>(number);
}

// What a step drew for one image: a rectangle, which is empty if the step is left out.
struct Draw {
  Sides first, sides;
};

// torch.rand, torch.randint and Tensor.uniform_ after torch.manual_seed.
class TorchDraws {
 public:
  explicit TorchDraws(uint64_t seed) : seed_(static_cast<uint32_t>(seed)) {}

  Draw of(const Step& step, Sides before) {
    Draw draw{};
    if (step.kind == Kind::kCrop) {
      draw.first[step.axis] = word() % (before[step.axis] - step.sides[step.axis] + 1);
    } else if (step.kind != Kind::kRemap && unit() < step.probability) {
      draw = step.kind == Kind::kFlip ? Draw{{}, before} : rectangle(step);
    }
    return draw;
  }

  bool in_doubt = false;

 private:
  uint32_t word() {
    if (!engine_) engine_.emplace(seed_);  // Seeding takes as long as a few images.
    return static_cast<uint32_t>((*engine_)());
  }

  float unit() { return static_cast<float>(word() & 0xFFFFFF) * 0x1p-24f; }

  float uniform(const float (&bounds)[2]) {
    const float value = unit() * (bounds[1] - bounds[0]) + bounds[0];
    // Some releases of torch turn the upper bound into the lower.
    in_doubt |= bounds[0] < bounds[1] && value >= std::nextafter(bounds[1], bounds[0]);
    return value;
  }

  Draw rectangle(const Step& step) {
    const auto [height, width] = step.sides;
    const auto [low, high] = step.log_aspect;
    // The relative errors of the area, of exp and of its argument, halved by the root.
    const double error = FLT_EPSILON * (3 + (high - low) / 2 + std::max(-low, high)) / 2;
    const auto rounded = [&](double side) {
      in_doubt |= std::abs(side - std::floor(side) - 0.5) <= side * error;
      return std::floor(side + 0.5);
    };
    for (int attempt = 0; attempt < 10; ++attempt) {
      const double area = static_cast<double>(height) * width * uniform(step.share);
      const double aspect = std::exp(uniform(step.log_aspect));
      const double h = rounded(std::sqrt(area * aspect)), w = rounded(std::sqrt(area / aspect));
      if (!(h < height && w < width)) continue;
      const Sides sides{static_cast<uint32_t>(h), static_cast<uint32_t>(w)};
      const uint32_t top = word() % (height - sides[0] + 1);
      return {{top, word() % (width - sides[1] + 1)}, sides};
    }
    return {};
  }

  uint32_t seed_;
  std::optional<std::mt19937> engine_;
};

TFS_INLINE void remap(const Step& step, const int32_t* maps, const Origin* from, Origin* to) {
  const int32_t* places = maps + step.first_place;
  const Origin fill = step.entry << kFillShift;
  for (size_t i = 0, side = step.sides[step.axis]; i < side; ++i) {
    to[i] = places[i] < 0 ? (from[~places[i]] & kPlaceBits) | fill : from[places[i]];
  }
}

// One thread's work space.
class Painter {
 public:
  template <class T>
  TFS_INLINE void paint(const Sample& sample, const Draw* draws, const uint8_t* next, T* out) {
    const Pipeline& pipeline = *sample.pipeline;
    const Sides sides = pipeline.sides();
    const auto [ys, xs] = trace(pipeline, draws);
    const T* table = static_cast<const T*>(pipeline.table);
    look_up_.run(sample, next, {ys, sides[0]}, {xs, sides[1]}, out);

    uint32_t mark = kFirstMark;
    for (size_t s = 0; s < pipeline.steps.size(); ++s) {
      if (pipeline.steps[s].kind != Kind::kErase) continue;
      for (size_t c = 0; c < pipeline.images.shape[1] && draws[s].sides[0] > 0; ++c) {
        const T value = table[c * pipeline.num_entries + pipeline.steps[s].entry];
        for (size_t y = 0, width = sides[1]; y < sides[0]; ++y) {
          if (!(ys[y] & mark)) continue;
          T* row = out + (c * sides[0] + y) * width;
          for (size_t x = 0; x < width; ++x) row[x] = xs[x] & mark ? value : row[x];
        }
      }
      mark <<= 1;
    }
  }

 private:
  // Returns the origin of each row, and of each column.
  TFS_INLINE std::array<Origin*, 2> trace(const Pipeline& pipeline, const Draw* draws) {
    const size_t longest = pipeline.longest_side;
    origins_.resize(4 * longest);
    const auto half = [&](size_t axis, bool second) {
      return origins_.data() + (2 * axis + second) * longest;
    };
    std::array<Origin*, 2> now{half(0, false), half(1, false)};
    for (size_t axis : {0, 1}) {
      std::copy(pipeline.first[axis].begin(), pipeline.first[axis].end(), now[axis]);
    }
    uint32_t mark = kFirstMark;
    for (const Step& step : pipeline.steps) {
      const Draw draw = *draws++;
      Origin*& line = now[step.axis];
      if (step.kind == Kind::kRemap) {
        Origin* to = half(step.axis, line < half(step.axis, true));
        remap(step, pipeline.places.data(), line, to);
        line = to;
      } else if (step.kind == Kind::kCrop) {
        line += draw.first[step.axis];
      } else if (step.kind == Kind::kFlip) {
        std::reverse(line, line + draw.sides[step.axis]);
      } else {
        for (size_t axis : {0, 1}) {
          for (size_t i = 0; i < draw.sides[axis]; ++i) now[axis][draw.first[axis] + i] |= mark;
        }
        mark <<= 1;
      }
    }
    return now;
  }

  std::vector<Origin> origins_;
  LookUp look_up_;
};

template <class T>
TFS_INLINE void paint_all(Span<const Sample> samples, const Draw* draws, size_t num_steps,
                          size_t image_items, T* out) {
  Painter painter;
  for (size_t i = 0; i < samples.size; ++i) {
    const uint8_t* next = samples[std::min(i + 1, samples.size - 1)].image;
    painter.paint(samples[i], draws + i * num_steps, next, out + i * image_items);
  }
}

}  // namespace

Pipeline::Pipeline(const Images& stored, Span<const double> numbers, Span<const int64_t> maps,
                   const void* entries, size_t count, bool has_floats)
    : images(stored), table(entries), num_entries(count) {
  require(count >= 256 && count <= kMaxEntries, "the table must have 256 to 512 entries");
  require(numbers.size % kStepNumbers == 0, "a step has the wrong length");
  require(images.shape[1] > 0, "an image has no channels");
  for (size_t axis : {0, 1}) {
    first[axis].resize(whole_number(static_cast<double>(images.shape[2 + axis]), 1, kPlaceBits));
    std::iota(first[axis].begin(), first[axis].end(), Origin{0});
  }
  longest_side = std::max(sides()[0], sides()[1]);
  steps.reserve(numbers.size / kStepNumbers);
  places.reserve(maps.size);
  size_t num_erasings = 0;
  for (const double* row = numbers.begin(); row != numbers.end(); row += kStepNumbers) {
    Step step{};
    step.kind = static_cast<Kind>(whole_number(row[0], 0, 4));
    if (step.kind == Kind::kHint) {
      if (has_floats && formulas.size() < images.shape[1]) {
        const auto* own = static_cast<const uint32_t*>(table) + formulas.size() * count;
        if (const auto found = formula_of(own, count, row[1], row[2])) formulas.push_back(*found);
      }
      continue;
    }
    step.sides = sides();
    if (step.kind != Kind::kErase) step.axis = whole_number(row[1], 0, 1);
    const uint32_t before = step.sides[step.axis];
    if (step.kind == Kind::kRemap) {
      const uint32_t side = step.sides[step.axis] = whole_number(row[2], 1, kPlaceBits);
      step.entry = whole_number(row[3], 255, count - 1);
      step.first_place = places.size();
      require(side <= maps.size - places.size(), "the maps are too short");
      for (int64_t i = 0, previous = 0; i < side; ++i) {
        const int64_t item = maps[places.size()], place = item < 0 ? ~item : item;
        require(item >= 0 || step.entry > 255, "a fill has no entry in the table");
        require(place < before && (i == 0 || std::abs(place - previous) <= 1),
                "a map must go from neighbour to neighbour within the image");
        places.push_back(static_cast<int32_t>(item));
        previous = place;
      }
      longest_side = std::max(longest_side, side);
    } else if (step.kind == Kind::kCrop) {
      step.sides[step.axis] = whole_number(row[2], 1, before);
    } else {
      step.probability = small_float(row[2]);
    }
    if (step.kind == Kind::kErase) {
      step.entry = whole_number(row[1], 0, count - 1);
      for (size_t end : {0, 1}) {
        step.share[end] = small_float(row[3 + end]);
        step.log_aspect[end] = small_float(row[5 + end]);
      }
      require(0 <= step.share[0] && step.share[0] <= step.share[1] &&
                  step.log_aspect[0] <= step.log_aspect[1],
              "the bounds of an erasing are out of order");
      require(++num_erasings <= kNumMarks, "there are too many erasings");
    }
    if (step.kind == Kind::kRemap && steps.empty()) {
      std::vector<Origin> moved(step.sides[step.axis]);
      remap(step, places.data(), first[step.axis].data(), moved.data());
      first[step.axis] = std::move(moved);
    } else {
      steps.push_back(step);
    }
  }
  if (formulas.size() < images.shape[1]) formulas.clear();
}

std::vector<size_t> augment(Span<const Sample> samples, const Groups& batches,
                            Span<const uint64_t> seeds, size_t item_size, void* out,
                            size_t max_threads) {
  require(seeds.size == batches.count(), "each batch must have a seed");
  if (samples.size == 0) return {};
  size_t num_steps = 0;
  for (const Sample& each : samples) num_steps = std::max(num_steps, each.pipeline->steps.size());

  std::vector<Draw> draws(samples.size * num_steps);
  std::vector<size_t> in_doubt;
  for (size_t batch = 0; batch < batches.count(); ++batch) {
    TorchDraws torch(seeds[batch]);
    for (size_t i = batches.start(batch); i < batches.start(batch + 1); ++i) {
      Draw* draw = draws.data() + i * num_steps;
      Sides before = samples[i].pipeline->first_sides();
      for (const Step& step : samples[i].pipeline->steps) {
        *draw++ = torch.of(step, before);
        before = step.sides;
      }
    }
    if (torch.in_doubt) in_doubt.push_back(batch);
  }

  constexpr size_t kPieceItems = size_t{1} << 15, kItemsPerWorker = size_t{1} << 17;
  const Pipeline& model = *samples[0].pipeline;
  const size_t items = model.images.shape[1] * model.sides()[0] * model.sides()[1];
  const size_t workers = std::min(max_threads, samples.size * items / kItemsPerWorker);
  const size_t per_piece = 1 + (workers > 1 ? kPieceItems : 32 * kPieceItems) / items;
  run_pieces((samples.size + per_piece - 1) / per_piece, workers, [&](size_t piece) {
    const size_t first = piece * per_piece, last = std::min(first + per_piece, samples.size);
    const auto paint = [&](auto* typed) {
      run_simd<paint_all<std::remove_pointer_t<decltype(typed)>>>(
          samples.slice(first, last), draws.data() + first * num_steps, num_steps, items,
          typed + first * items);
    };
    if (item_size == 1) paint(static_cast<uint8_t*>(out));
    if (item_size == 2) paint(static_cast<uint16_t*>(out));
    if (item_size == 4) paint(static_cast<uint32_t*>(out));
    if (item_size == 8) paint(static_cast<uint64_t*>(out));
    check_interrupt((last - first) * items);
  });
  return in_doubt;
}

}  // namespace tfs
