// Threads for a job of about a millisecond. Like those of parallel.h, they end within the call.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#ifdef __linux__
#include <pthread.h>
#include <sched.h>
#endif

namespace tfs {

// Linux often queues a new thread behind its parent, even beside an idle CPU, and moves it only
// after a short job is over. The threads must not have ended.
inline void keep_off_this_cpu([[maybe_unused]] std::vector<std::thread>& threads) {
#ifdef __linux__
  cpu_set_t others;
  const int cpu = sched_getcpu();
  if (threads.empty() || cpu < 0 || sched_getaffinity(0, sizeof others, &others) != 0) return;
  CPU_CLR(cpu, &others);
  for (auto& thread : threads)
    pthread_setaffinity_np(thread.native_handle(), sizeof others, &others);
#endif
}

// A thread that shares its CPU with a busy one may wait milliseconds for its turn. This lets it end
// on the caller's CPU, which is about to be idle. The thread must not have ended.
inline void bring_to_this_cpu([[maybe_unused]] std::thread& thread) {
#ifdef __linux__
  const int cpu = sched_getcpu();
  if (cpu < 0) return;
  cpu_set_t own;
  CPU_ZERO(&own);
  CPU_SET(cpu, &own);
  pthread_setaffinity_np(thread.native_handle(), sizeof own, &own);
#endif
}

// Calls body(0) .. body(count - 1). Threads claim pieces as they go, so a late one takes fewer.
template <class Body>
void run_pieces(size_t count, size_t num_threads, const Body& body) {
  // A thread that is running finishes its last piece within about this time.
  constexpr std::chrono::microseconds kPatience(100);
  std::atomic<size_t> next{0}, num_done{0};
  std::vector<bool> is_done(num_threads + 1);
  std::exception_ptr failure;
  std::mutex mutex;
  const auto work = [&](size_t number) {
    std::exception_ptr own;
    try {
      for (size_t piece = next++; piece < count; piece = next++) body(piece);
    } catch (...) {
      own = std::current_exception();
    }
    const std::lock_guard lock(mutex);  // So no thread ends before it has been placed.
    if (own) failure = own;
    is_done[number] = true;
    ++num_done;
  };
  std::vector<std::thread> threads;
  {
    const std::lock_guard lock(mutex);
    try {
      while (threads.size() + 1 < num_threads) threads.emplace_back(work, threads.size());
    } catch (const std::exception&) {
      // The system has no thread to spare, so the others do more.
    }
    keep_off_this_cpu(threads);
  }
  work(threads.size());
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (num_done <= threads.size() && std::chrono::steady_clock::now() < deadline) {
  }
  {
    const std::lock_guard lock(mutex);
    for (size_t i = 0; i < threads.size(); ++i) {
      if (!is_done[i]) bring_to_this_cpu(threads[i]);
    }
  }
  for (auto& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tfs
