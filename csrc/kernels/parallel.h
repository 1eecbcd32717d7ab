// Threads that start and end within one call, so that a later fork inherits none.
#pragma once

#include <algorithm>
#include <exception>
#include <thread>
#include <vector>

#include "span.h"

namespace tfs {

struct Range {
  size_t first;
  size_t last;
};

// Below this many items a thread costs more to start than it saves.
constexpr size_t kItemsPerThread = size_t{1} << 17;

inline size_t workers_for(size_t items, size_t max_threads) {
  return std::max<size_t>(1, std::min(max_threads, items / kItemsPerThread));
}

inline Range range_of_worker(size_t items, size_t worker, size_t workers) {
  const auto start = [&](size_t w) { return items / workers * w + std::min(w, items % workers); };
  return {start(worker), start(worker + 1)};
}

// Whole groups, such that the workers get about equally many items.
inline Range range_of_worker(const Groups& groups, size_t worker, size_t workers) {
  const auto offsets = groups.offsets();
  const auto group_at = [&](size_t item) {
    return static_cast<size_t>(
        std::lower_bound(offsets.begin(), offsets.end(), static_cast<int64_t>(item)) -
        offsets.begin());
  };
  const Range items = range_of_worker(groups.total(), worker, workers);
  return {group_at(items.first), worker + 1 == workers ? groups.count() : group_at(items.last)};
}

// Calls body(0) .. body(workers - 1), and rethrows the first failure once all have ended.
template <class Body>
void run_workers(size_t workers, const Body& body) {
  if (workers == 1) return body(size_t{0});
  std::vector<std::exception_ptr> failures(workers);
  const auto guarded = [&](size_t worker) {
    try {
      body(worker);
    } catch (...) {
      failures[worker] = std::current_exception();
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(workers);
  for (size_t worker = 1; worker < workers; ++worker) {
    try {
      threads.emplace_back(guarded, worker);
    } catch (const std::exception&) {
      guarded(worker);  // The system has no thread to spare.
    }
  }
  guarded(0);
  for (auto& thread : threads) thread.join();
  for (const auto& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace tfs
