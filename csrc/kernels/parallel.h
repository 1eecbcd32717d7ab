// Threads that start and end within one call, so that a later fork inherits none.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "interrupt.h"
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

// Calls body(0) .. body(workers - 1). A failure or an interrupt stops the other workers at their
// next check. Once all have ended, an interrupt is rethrown, or else the first failure.
template <class Body>
void run_workers(size_t workers, const Body& body) {
  if (workers == 1) return body(size_t{0});
  std::vector<std::exception_ptr> failures(workers);
  std::atomic<bool> stop{false};
  const auto guarded = [&](size_t worker, const auto& work) {
    try {
      work(worker);
    } catch (const Stopped&) {
    } catch (...) {
      failures[worker] = std::current_exception();
      stop = true;
    }
  };

  std::mutex mutex;
  std::condition_variable ended;
  size_t num_ended = 0;
  const auto in_thread = [&](size_t worker) {
    const InterruptScope scope(stop);
    guarded(worker, body);
    const std::lock_guard lock(mutex);
    ++num_ended;
    ended.notify_one();
  };
  std::vector<std::thread> threads;
  threads.reserve(workers);
  try {
    while (threads.size() + 1 < workers) threads.emplace_back(in_thread, threads.size() + 1);
  } catch (const std::exception&) {
    // The system has no thread to spare, so the caller does the rest.
  }

  // Only the calling thread learns of an interrupt, so it keeps checking while it waits.
  const auto others_ended = [&] {
    std::unique_lock lock(mutex);
    return ended.wait_for(lock, InterruptScope::kInterval,
                          [&] { return num_ended == threads.size(); });
  };
  guarded(0, [&](size_t) {
    body(size_t{0});
    for (size_t worker = threads.size() + 1; worker < workers; ++worker) body(worker);
    while (!others_ended()) check_interrupt();
  });
  for (auto& thread : threads) thread.join();
  for (const auto& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace tfs
