#include "balanced_draw.h"

namespace tfs {
namespace {

using feistel::kLanes;

// Each lane runs the network of its own label.
struct Lanes {
  uint32_t high[kLanes], low[kLanes];
  uint32_t high_count[kLanes], high_shift[kLanes], low_shift[kLanes], tweak[kLanes];
};

TFS_INLINE void encrypt_by_label(Lanes* lanes, size_t count, const feistel::Keys* keys) {
  const auto shape_of = [=](size_t i) {
    return feistel::Shape{lanes->high_count[i], lanes->high_shift[i], lanes->low_shift[i]};
  };
  const auto tweak_of = [=](size_t i) { return lanes->tweak[i]; };
  feistel::encrypt(lanes->high, lanes->low, count, *keys, shape_of, tweak_of);
}

}  // namespace

BalancedDraw::BalancedDraw(const Groups& members, const Groups& slots,
                           Span<const int64_t> first_turns, uint64_t key)
    : num_slots_(slots.total()), keys_(key) {
  require(members.count() == slots.count() && members.count() == first_turns.size,
          "members, slots and first turns must have the same labels");
  labels_.reserve(members.count() + 1);
  for (size_t k = 0; k < members.count(); ++k) {
    require(members.size(k) > 0, "a label has no members");
    Random random(subkey(key, k));
    const uint64_t rotation = random.below(members.size(k));
    labels_.push_back({slots.start(k), members.start(k), members.size(k),
                       static_cast<uint64_t>(first_turns[k]) % members.size(k), rotation,
                       feistel::Shape::covering(members.size(k)),
                       static_cast<uint32_t>(random.bits() >> 32)});
  }
  labels_.push_back({num_slots_, 0, 0, 0, 0, {}, 0});

  // With many more entries than labels, a search seldom takes a step.
  const uint64_t max_entries = std::max<uint64_t>(1024, 8 * members.count());
  while (num_slots_ >> guide_shift_ > max_entries) ++guide_shift_;
  size_t label = 0;
  for (uint64_t slot = 0; slot < num_slots_; slot += uint64_t{1} << guide_shift_) {
    while (labels_[label + 1].first_slot <= slot) ++label;
    guide_.push_back(label);
  }
}

const BalancedDraw::Label& BalancedDraw::label_of(uint64_t slot) const {
  require(slot < num_slots_, "a slot lies outside the epoch");
  const Label* label = &labels_[guide_[slot >> guide_shift_]];
  while (label[1].first_slot <= slot) ++label;
  return *label;
}

void BalancedDraw::apply(Span<int64_t> slots) const {
  Lanes lanes;
  const Label* labels[kLanes];
  for (size_t done = 0; done < slots.size; done += kLanes) {
    const size_t count = std::min(kLanes, slots.size - done);
    for (size_t i = 0; i < count; ++i) {
      const auto slot = static_cast<uint64_t>(slots[done + i]);
      const Label& label = label_of(slot);
      const uint64_t turn = (slot - label.first_slot + label.first_turn) % label.num_members;
      labels[i] = &label;
      lanes.high[i] = label.shape.high_of(turn);
      lanes.low[i] = label.shape.low_of(turn);
      lanes.high_count[i] = label.shape.high_count;
      lanes.high_shift[i] = label.shape.high_shift;
      lanes.low_shift[i] = label.shape.low_shift;
      lanes.tweak[i] = label.tweak;
    }
    run_simd<encrypt_by_label>(&lanes, count, &keys_);
    for (size_t i = 0; i < count; ++i) {
      const Label& label = *labels[i];
      uint64_t member = label.shape.join(lanes.high[i], lanes.low[i]);
      if (member >= label.num_members) {
        member =
            feistel::walk_into_range(member, label.num_members, label.shape, keys_, label.tweak);
      }
      member += label.rotation;
      member = std::min(member, member - label.num_members);
      slots[done + i] = static_cast<int64_t>(label.first_member + member);
    }
  }
}

}  // namespace tfs
