// Maps the slots of a balanced epoch to members. Frozen: it defines the balanced order.
//
// Label k owns the next quota[k] slots, and fills them by cycling through a keyed permutation of
// its members. Memory follows the number of labels.
#pragma once

#include <vector>

#include "feistel.h"
#include "span.h"

namespace tfs {

class BalancedDraw {
 public:
  struct Label {
    uint64_t first_slot;
    uint64_t first_member;
    uint64_t num_members;
    uint64_t first_turn;
    uint64_t rotation;  // Gives each member the same chance even where the network is tiny.
    feistel::Shape shape;
    uint32_t tweak;
  };

  // Both cut by label: `members` the samples, `slots` the epoch. `first_turns` says how far into
  // its cycle each label begins.
  BalancedDraw(const Groups& members, const Groups& slots, Span<const int64_t> first_turns,
               uint64_t key);

  // Replaces each slot by a position in the array of members.
  void apply(Span<int64_t> slots) const;

 private:
  const Label& label_of(uint64_t slot) const;

  uint64_t num_slots_;
  feistel::Keys keys_;
  std::vector<Label> labels_;  // Ends with a sentinel.
  std::vector<size_t> guide_;  // The label of slot i << guide_shift_, where a search starts.
  uint32_t guide_shift_ = 0;
};

}  // namespace tfs
