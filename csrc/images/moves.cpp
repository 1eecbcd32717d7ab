#include "moves.h"

#include <numeric>

namespace tfs::images {
namespace {

void require_margins(Margins margins) {
  for (const Sides both : margins) {
    for (const int32_t margin : both) {
      require(margin >= 0 && margin <= kMaxSide, "a margin is negative or too wide");
    }
  }
}

void add_pad(Plan& plan, Margins margins, Border border) {
  if (margins == Margins{}) return;
  const Sides sides = plan.sides();
  const auto [before, after] = margins;
  for (const size_t axis : {kRows, kColumns}) {
    const int32_t widest = std::max(before[axis], after[axis]);
    if (border.mirrors_once && border.mode == Padding::kReflect)
      refuse_unless(widest < sides[axis]);
    if (border.mirrors_once && border.mode == Padding::kSymmetric) {
      refuse_unless(widest <= sides[axis]);
    }
  }
  plan.add(Pad{before, border.mode, border.fill},
           checked_sides(before[0] + sides[0] + after[0], before[1] + sides[1] + after[1]));
}

// Returns the place in a line of `side` pixels that a mirrored place outside of it shows.
int32_t mirrored(int32_t place, int32_t side, Padding mode) {
  const int32_t repeats_edge = mode == Padding::kSymmetric;
  const int32_t period = std::max(1, 2 * (side - 1 + repeats_edge));
  int32_t phase = place < 0 ? -place - repeats_edge : place;
  if (phase >= period) phase %= period;
  return phase < side ? phase : period - repeats_edge - phase;
}

TFS_INLINE void undo_pad(const Pad& pad, size_t axis, int32_t side, Span<Origin> line) {
  const int32_t first = pad.first[axis];
  if (pad.mode == Padding::kReflect || pad.mode == Padding::kSymmetric) {
    for (Origin& origin : line) {
      const int32_t place = static_cast<int32_t>(origin & kPlaceBits) - first;
      origin = (origin & ~kPlaceBits) | static_cast<Origin>(mirrored(place, side, pad.mode));
    }
    return;
  }
  const Origin fill = pad.mode == Padding::kConstant ? (kFirstFill + pad.fill) << kFillShift : 0;
  for (Origin& origin : line) {
    const int32_t place = static_cast<int32_t>(origin & kPlaceBits) - first;
    const int32_t nearest = std::min(std::max(place, 0), side - 1);
    const bool is_filled = (place != nearest) & (origin >> kFillShift == 0);
    origin = (origin & ~kPlaceBits) | static_cast<Origin>(nearest) | (is_filled ? fill : 0);
  }
}

// Turns places in the result of a move into places in its input.
TFS_INLINE void undo(const Operation& move, size_t axis, Origin mark, Span<Origin> line) {
  const int32_t side = move.before[axis];
  if (const Pad* pad = move.as<Pad>()) {
    undo_pad(*pad, axis, side, line);
  } else if (const Crop* crop = move.as<Crop>()) {
    const auto first = static_cast<Origin>(crop->first[axis]);
    for (Origin& origin : line) origin += first;
  } else if (const Erase* erase = move.as<Erase>()) {
    const auto first = static_cast<Origin>(erase->box.first[axis]);
    const auto length = static_cast<Origin>(erase->box.sides[axis]);
    for (Origin& origin : line) {
      const bool is_covered =
          ((origin & kPlaceBits) - first < length) & (origin >> kFillShift == 0);
      origin |= is_covered ? mark : 0;
    }
  } else if (move.as<Flip>()->axis == axis) {
    for (Origin& origin : line) origin += static_cast<Origin>(side - 1) - 2 * (origin & kPlaceBits);
  }
}

TFS_INLINE void undo_all(Span<const Operation> moves, size_t axis, Span<Origin> line) {
  std::iota(line.begin(), line.end(), Origin{0});
  Origin mark = kFirstMark;
  for (size_t i = moves.size; i-- > 0;) {
    undo(moves[i], axis, mark, line);
    if (moves[i].as<Erase>()) mark <<= 1;
  }
}

}  // namespace

Step pad(Margins margins, Border border) {
  require_margins(margins);
  return {[=](Draws&, Plan& plan) {
    if (margins == Margins{}) plan.add(Crop{}, plan.sides());  // The real step makes a copy.
    add_pad(plan, margins, border);
  }};
}

Step center_crop(Sides size, uint32_t fill) {
  checked_sides(size[0], size[1]);
  return {[=](Draws&, Plan& plan) {
    Margins margins{};
    Sides first{};
    for (const size_t axis : {kRows, kColumns}) {
      const int32_t excess = plan.sides()[axis] - size[axis];
      if (excess > 0) first[axis] = static_cast<int32_t>(std::nearbyint(excess / 2.0));
      if (excess < 0) margins[0][axis] = -excess / 2;
      if (excess < 0) margins[1][axis] = (1 - excess) / 2;
    }
    add_pad(plan, margins, {Padding::kConstant, fill, false});
    plan.add(Crop{first}, size);
  }};
}

Step random_crop(Sides size, Margins margins, bool pad_if_needed, Border border, bool is_v2) {
  checked_sides(size[0], size[1]);
  require_margins(margins);
  return {[=](Draws& draws, Plan& plan) {
    if (!is_v2) add_pad(plan, margins, border);
    Margins rest = is_v2 ? margins : Margins{};
    for (const size_t axis : {kRows, kColumns}) {
      const int32_t missing = size[axis] - plan.sides()[axis] - rest[0][axis] - rest[1][axis];
      if (missing <= 0) continue;
      refuse_unless(pad_if_needed);
      for (Sides& margin : rest) margin[axis] += missing;
    }
    add_pad(plan, rest, border);

    const Sides sides = plan.sides();
    Sides first{};
    for (const size_t axis : {kRows, kColumns}) {
      if (is_v2 ? sides[axis] != size[axis] : sides != size) {
        first[axis] = draws.below(sides[axis] - size[axis] + 1);
      }
    }
    plan.add(Crop{first}, size);
  }};
}

Step flip(size_t axis) {
  require(axis == kRows || axis == kColumns, "the axis must be 0 or 1");
  return {[=](Draws&, Plan& plan) { plan.add(Flip{axis}, plan.sides()); }};
}

Step erase(Bounds share, Bounds log_ratio, uint32_t fill) {
  return {[=](Draws& draws, Plan& plan) {
    const Sides sides = plan.sides();
    for (int attempt = 0; attempt < 10; ++attempt) {
      const auto [height, width] =
          draw_rectangle(draws, static_cast<double>(area_of(sides)), share, log_ratio);
      if (!(height < sides[0] && width < sides[1])) continue;
      Box box{{}, {static_cast<int32_t>(height), static_cast<int32_t>(width)}};
      for (const size_t axis : {kRows, kColumns}) {
        box.first[axis] = draws.below(sides[axis] - box.sides[axis] + 1);
      }
      return plan.add(Erase{box, fill}, sides);
    }
  }};
}

void Trace::follow(Span<const Operation> moves, Sides sides) {
  erasings_.clear();
  for (size_t i = moves.size; i-- > 0;) {
    if (const Erase* erase = moves[i].as<Erase>()) erasings_.push_back(erase->fill);
  }
  refuse_unless(erasings_.size() <= kNumMarks);
  sides_ = sides;
  const auto height = static_cast<size_t>(sides[0]), width = static_cast<size_t>(sides[1]);
  origins_.resize(height + width);
  run_simd<undo_all>(moves, kRows, Span<Origin>{origins_.data(), height});
  run_simd<undo_all>(moves, kColumns, Span<Origin>{origins_.data() + height, width});
}

void Trace::find_stretches() {
  stretches_.clear();
  const Span<const Origin> columns = xs();
  const auto place = [&](size_t x) { return static_cast<int32_t>(columns[x] & kPlaceBits); };
  for (size_t first = 0, end = 1; first < columns.size; first = end++) {
    const uint32_t entry = columns[first] >> kFillShift;
    const int32_t direction = end < columns.size ? place(end) - place(first) : 0;
    while (end < columns.size && columns[end] >> kFillShift == entry &&
           place(end) - place(end - 1) == direction) {
      ++end;
    }
    stretches_.push_back({static_cast<int32_t>(end - first), place(first), direction, entry});
  }
}

}  // namespace tfs::images
