// Sets of classes to draw from, by weight. Frozen: they define the partitions.
#pragma once

#include <vector>

#include "random.h"

namespace tfs {

// Every class that has samples weighs alpha.
class EvenUrn {
 public:
  EvenUrn(const Groups& classes, double alpha) : alpha_(alpha) {
    for (size_t k = 0; k < classes.count(); ++k) {
      if (classes.size(k) > 0) open_.push_back(k);
    }
  }

  double weight() const { return alpha_ * static_cast<double>(open_.size()); }
  size_t draw(Random& random) { return open_[drawn_ = random.below(open_.size())]; }

  void remove_drawn() {
    open_[drawn_] = open_.back();
    open_.pop_back();
  }

 private:
  double alpha_;
  std::vector<size_t> open_;
  size_t drawn_ = 0;
};

// Class k weighs alphas[k]. In a binary tree, node i holds the sum of nodes 2i and 2i + 1.
class WeightedUrn {
 public:
  explicit WeightedUrn(Span<const double> alphas) : count_(alphas.size), sums_(2 * alphas.size) {
    for (size_t k = 0; k < count_; ++k) sums_[count_ + k] = alphas[k];
    for (size_t node = count_ - 1; node > 0; --node) add_up(node);
  }

  double weight() const { return sums_[1]; }

  size_t draw(Random& random) {
    double level = random.uniform() * weight();
    for (drawn_ = 1; drawn_ < count_;) {
      drawn_ *= 2;
      // Rounding must not lead into a branch that is empty.
      if (level >= sums_[drawn_] && sums_[drawn_ + 1] > 0) level -= sums_[drawn_++];
    }
    return drawn_ - count_;
  }

  // Sums are added anew, because a subtraction would lose the small weights beside a large one.
  void remove_drawn() {
    sums_[drawn_] = 0;
    for (size_t node = drawn_ / 2; node > 0; node /= 2) add_up(node);
  }

 private:
  void add_up(size_t node) { sums_[node] = sums_[2 * node] + sums_[2 * node + 1]; }

  size_t count_;
  std::vector<double> sums_;
  size_t drawn_ = 0;
};

}  // namespace tfs
