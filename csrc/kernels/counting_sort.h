// Counts integer labels that lie close together, then groups or encodes them.
//
// The labels belong to the caller and another thread may write to them. So every pass checks what
// it reads, and a change ends in an error or in some valid code, never in a write out of bounds.
#pragma once

#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "batches.h"
#include "parallel.h"

namespace tfs {

template <class T>
class CountingSort {
 public:
  // Empty when the labels are too far apart for a table in proportion to their number.
  static std::optional<CountingSort> of(Span<const T> labels, size_t max_threads) {
    // A guess from a few labels usually holds, and saves a pass over all of them.
    constexpr size_t kProbes = 512;
    for (const size_t step : {labels.size / kProbes + 1, size_t{1}}) {
      const auto [lowest, highest] = extremes(labels, step);
      const uint64_t spread = bits_of(highest) - bits_of(lowest);
      if (spread > std::max<uint64_t>(2 * labels.size, 1024)) return std::nullopt;
      const uint64_t margin = spread / 16 + 8;
      const uint64_t below = std::min(margin, bits_of(lowest) - bits_of(Limits::min()));
      const uint64_t above = std::min(margin, bits_of(Limits::max()) - bits_of(highest));
      CountingSort sorter(labels, bits_of(lowest) - below, below + spread + above + 1, max_threads);
      if (sorter.count()) return sorter;
    }
    throw std::invalid_argument(kChanged);
  }

  size_t num_keys() const { return occupied_.size(); }

  void write_keys(Span<T> keys) const {
    for (size_t k = 0; k < num_keys(); ++k) keys[k] = static_cast<T>(base_ + occupied_[k]);
  }

  // A stable counting sort. `offsets` has num_keys() + 1 entries, `order` one for each label.
  void group(Span<int64_t> offsets, Span<int64_t> order) {
    std::vector<size_t> ends;
    ends.reserve(num_keys() * tables_.size());
    size_t start = 0;
    for (size_t k = 0; k < num_keys(); ++k) {
      offsets[k] = static_cast<int64_t>(start);
      for (auto& table : tables_) {
        start += std::exchange(table[occupied_[k]], start);
        ends.push_back(start);
      }
    }
    offsets[num_keys()] = static_cast<int64_t>(start);

    if (tables_.size() > 1) {
      run_workers(tables_.size(), [&](size_t worker) { touch_pages(worker, order); });
    }
    run_workers(tables_.size(), [&](size_t worker) { scatter(worker, order); });

    const size_t* end = ends.data();
    for (const size_t slot : occupied_) {
      for (const auto& table : tables_) require(table[slot] == *end++, kChanged);
    }
  }

  // Writes each label's place among the sorted keys.
  template <class Code>
  void encode(Span<Code> codes) const {
    std::vector<Code> code_of(width_ + 1);
    for (size_t k = 0; k < num_keys(); ++k) code_of[occupied_[k]] = static_cast<Code>(k);
    run_workers(tables_.size(), [&](size_t worker) {
      scan(worker,
           [table = code_of.data(), codes](size_t i, size_t slot) { codes[i] = table[slot]; });
    });
  }

 private:
  using Limits = std::numeric_limits<T>;
  static constexpr const char* kChanged = "the labels changed while they were being read";

  CountingSort(Span<const T> labels, uint64_t base, size_t width, size_t max_threads)
      : labels_(labels), base_(base), width_(width) {
    // Each worker has a table, so wide tables get fewer workers.
    const size_t affordable = std::max<size_t>(1, 4 * labels.size / width);
    tables_.resize(std::min(affordable, workers_for(labels.size, max_threads)));
  }

  // Sign-extended, so that differences come out right modulo 2^64.
  static uint64_t bits_of(T label) { return static_cast<uint64_t>(label); }

  static std::pair<T, T> extremes(Span<const T> labels, size_t step) {
    T lowest = labels.size > 0 ? labels[0] : T{0}, highest = lowest;
    for (size_t i = 0; i < labels.size; i += step) {
      const T label = labels[i];
      lowest = std::min(lowest, label);
      highest = std::max(highest, label);
    }
    return {lowest, highest};
  }

  // Calls in_batches with the slots of a worker's labels. A label without a slot gets slot width_.
  template <class... Steps>
  TFS_INLINE void scan(size_t worker, Steps... steps) const {
    const auto [first, last] = range_of_worker(labels_.size, worker, tables_.size());
    const auto slot_at = [labels = labels_.data, base = base_, width = uint64_t{width_}](size_t i) {
      prefetch(labels, i + 256);
      const uint64_t slot = bits_of(labels[i]) - base;
      return static_cast<size_t>(slot < width ? slot : width);
    };
    in_batches(first, last, slot_at, steps...);
  }

  bool count() {
    run_workers(tables_.size(), [&](size_t worker) {
      // The slack keeps tables off each other's cache lines.
      interruptible_resize(tables_[worker], width_ + 16);
      scan(worker, [counts = tables_[worker].data()](size_t, size_t slot) { ++counts[slot]; });
    });
    interruptible_for(0, width_ + 1, [&](size_t slot) {
      size_t total = 0;
      for (const auto& table : tables_) total += table[slot];
      if (total > 0) occupied_.push_back(slot);
    });
    return occupied_.empty() || occupied_.back() != width_;
  }

  // Otherwise the workers would all fault on the same pages, and wait for each other.
  void touch_pages(size_t worker, Span<int64_t> order) const {
    const auto [first, last] = range_of_worker(order.size, worker, tables_.size());
    for (size_t i = first; i < last; i += 512) order[i] = 0;
  }

  void scatter(size_t worker, Span<int64_t> order) {
    const auto advance = [cursors = tables_[worker].data(), order](size_t slot) {
      const size_t at = cursors[slot]++;
      require(at < order.size, kChanged);
      prefetch(order.data, at + 2);
      return at;
    };
    scan(worker, advance, [order](size_t i, size_t at) { order[at] = static_cast<int64_t>(i); });
  }

  Span<const T> labels_;
  uint64_t base_;  // The label of slot 0.
  size_t width_;
  std::vector<std::vector<size_t>> tables_;  // Per worker: counts, and then cursors.
  std::vector<size_t> occupied_;
};

}  // namespace tfs
