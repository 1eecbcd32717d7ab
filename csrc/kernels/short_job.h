// Threads for a job of about a millisecond. Like those of parallel.h, they end within the call.
#pragma once

#include <atomic>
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

// Calls body(0) .. body(count - 1). Threads claim pieces as they go, so a late one takes fewer.
template <class Body>
void run_pieces(size_t count, size_t num_threads, const Body& body) {
  std::atomic<size_t> next{0};
  std::exception_ptr failure;
  std::mutex mutex;
  const auto work = [&] {
    std::exception_ptr own;
    try {
      for (size_t piece = next++; piece < count; piece = next++) body(piece);
    } catch (...) {
      own = std::current_exception();
    }
    const std::lock_guard lock(mutex);  // So no thread ends before it has been placed.
    if (own) failure = own;
  };
  std::vector<std::thread> threads;
  {
    const std::lock_guard lock(mutex);
    try {
      while (threads.size() + 1 < num_threads) threads.emplace_back(work);
    } catch (const std::exception&) {
      // The system has no thread to spare, so the others do more.
    }
    keep_off_this_cpu(threads);
  }
  work();
  for (auto& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tfs
