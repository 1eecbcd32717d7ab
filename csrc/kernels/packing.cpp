#include "packing.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace tfs {
namespace {

// The first number in [low, high) that passes a test which all later ones pass; else `high`.
template <class Test>
size_t first_passing(size_t low, size_t high, Test passes) {
  while (low < high) {
    const size_t middle = low + (high - low) / 2;
    if (passes(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Cuts the samples into padded batches, each as full as `budget` allows but not empty. The first
// `lean` batches have one token less. Calls visit(first sample, batches, their size, their length).
template <class Visit>
size_t cut_padded(const LengthRuns& runs, size_t budget, size_t lean, Visit visit) {
  size_t sample = 0, count = 0;
  for (size_t run = 0; run < runs.samples.count(); ++run) {
    const size_t end = runs.samples.start(run + 1);
    while (sample < end) {
      const size_t room = budget - (count < lean);
      const size_t size = std::max<size_t>(1, room / static_cast<size_t>(runs.lengths[run]));
      size_t batches = (end - sample + size - 1) / size;
      if (count < lean) batches = std::min(batches, lean - count);
      visit(sample, batches, size, runs.lengths[run]);
      sample += batches * size;
      count += batches;
    }
  }
  return count;
}

size_t count_padded(const LengthRuns& runs, size_t budget, size_t lean) {
  return cut_padded(runs, budget, lean, [](auto...) {});
}

}  // namespace

LengthRuns::LengthRuns(Span<const int64_t> run_lengths, const Groups& groups, int64_t max_cost)
    : lengths(run_lengths.begin(), run_lengths.end()), samples(groups), budget(max_cost) {
  require(!lengths.empty() && lengths.size() == samples.count(), "each run must have a length");
  require(budget <= kLimit && samples.total() <= kLimit, "too large a budget, or too many samples");
  require(std::is_sorted(lengths.rbegin(), lengths.rend()), "lengths must not increase");
  require(lengths.back() > 0 && lengths.front() <= budget, "lengths must be from 1 to the budget");
  for (size_t run = 0; run < samples.count(); ++run) {
    require(samples.size(run) > 0, "a run is empty");
  }
}

size_t count_padded(const LengthRuns& runs) {
  return count_padded(runs, static_cast<size_t>(runs.budget), 0);
}

Costs pack_padded(const LengthRuns& runs, size_t count, Span<int64_t> batch_of) {
  require(count_padded(runs) <= count && count <= batch_of.size, "no such number of batches");
  // The least budget that needs no more batches. Each lean batch then adds one batch or none.
  const size_t budget = first_passing(1, static_cast<size_t>(runs.budget),
                                      [&](size_t b) { return count_padded(runs, b, 0) <= count; });
  const size_t lean = first_passing(
      0, count, [&](size_t fewer) { return count_padded(runs, budget, fewer + 1) > count; });
  Costs costs;
  cut_padded(runs, budget, lean, [&](size_t first, size_t batches, size_t size, int64_t length) {
    for (; batches > 0; --batches, first += size) {
      const auto members = batch_of.slice(first, std::min(first + size, batch_of.size));
      std::fill(members.begin(), members.end(), static_cast<int64_t>(costs.size()));
      costs.push_back(static_cast<int64_t>(members.size) * length);
    }
  });
  return costs;
}

Costs pack_evenly(const LengthRuns& runs, size_t count, Span<int64_t> batch_of) {
  require(count > 0 && count <= batch_of.size, "no such number of batches");
  int64_t total = 0;
  for (size_t run = 0; run < runs.samples.count(); ++run) {
    total += runs.lengths[run] * static_cast<int64_t>(runs.samples.size(run));
  }
  // The lightest cost only rises, so a list of batches for each cost does the work of a heap.
  // Large costs share lists, which makes "lightest" right to a 2^-15th of the limit.
  const int64_t mean = std::min(runs.budget, total / static_cast<int64_t>(count));
  const int64_t limit = std::min(runs.budget, 2 * (mean + runs.lengths.front()));
  int shift = 0;
  while (limit >> shift >= 1 << 16) ++shift;
  constexpr uint32_t kNone = 0xffffffff;
  std::vector<uint32_t> heads(static_cast<size_t>(limit >> shift) + 1, kNone), next(count);

  Costs costs(count);
  size_t lightest = 0;
  for (size_t run = 0; run < runs.samples.count(); ++run) {
    const int64_t length = runs.lengths[run];
    for (size_t i = runs.samples.start(run), end = runs.samples.start(run + 1); i < end; ++i) {
      auto batch = static_cast<uint32_t>(i);
      if (i >= count) {
        while (heads[lightest] == kNone) ++lightest;
        batch = heads[lightest];
        heads[lightest] = next[batch];
      }
      const int64_t cost = costs[batch] += length;
      if (cost > limit) return {};
      uint32_t& head = heads[static_cast<size_t>(cost >> shift)];
      next[batch] = head;
      head = batch;
      batch_of[i] = batch;
    }
  }
  return costs;
}

Costs pack_tightly(const LengthRuns& runs, Span<int64_t> batch_of) {
  const auto& lengths = runs.lengths;
  std::vector<size_t> taken(lengths.size()), skip(lengths.size() + 1);
  std::iota(skip.begin(), skip.end(), size_t{0});
  // The first run that fits and has samples left. Used runs are skipped as in union-find.
  const auto longest_within = [&](int64_t room) {
    const auto fitting = std::lower_bound(lengths.begin(), lengths.end(), room, std::greater<>());
    auto run = static_cast<size_t>(fitting - lengths.begin());
    while (skip[run] != run) run = skip[run] = skip[skip[run]];
    return run;
  };

  Costs costs;
  for (size_t left = batch_of.size; left > 0;) {
    int64_t room = runs.budget;
    for (size_t run; (run = longest_within(room)) < lengths.size();) {
      const auto members = runs.samples.of(batch_of, run);
      const size_t count =
          std::min(members.size - taken[run], static_cast<size_t>(room / lengths[run]));
      std::fill_n(members.data + taken[run], count, static_cast<int64_t>(costs.size()));
      if ((taken[run] += count) == members.size) skip[run] = run + 1;
      room -= static_cast<int64_t>(count) * lengths[run];
      left -= count;
    }
    costs.push_back(runs.budget - room);
  }
  return costs;
}

}  // namespace tfs
