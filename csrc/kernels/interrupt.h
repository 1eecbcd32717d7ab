// Lets the caller stop a long kernel, as Ctrl-C asks. Loops report their work, and unwind when
// told.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <vector>

namespace tfs {

// Ends a worker whose call has been stopped by another thread.
struct Stopped {};

// While one exists, its thread can be interrupted wherever it calls check_interrupt.
class InterruptScope {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{50};
  // Work is counted in steps of some nanoseconds. This many make a look at the clock negligible.
  static constexpr size_t kStepsPerCheck = size_t{1} << 16;

  // For the thread that makes a call. `poll` stops the call by throwing, and may be null.
  explicit InterruptScope(void (*poll)()) : poll_(poll), outer_(current) { current = this; }

  // For a worker, which ends once `stop` is set.
  explicit InterruptScope(const std::atomic<bool>& stop) : stop_(&stop), outer_(current) {
    current = this;
  }

  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope() { current = outer_; }

  void count(size_t steps) {
    if ((steps_ += steps) < kStepsPerCheck) return;
    steps_ = 0;
    if (stop_ != nullptr && *stop_) throw Stopped{};
    if (poll_ == nullptr) return;
    // The first check only starts the clock, so that a short call never polls.
    const auto now = Clock::now();
    if (now < next_poll_) return;
    if (next_poll_ != Clock::time_point{}) poll_();
    next_poll_ = now + kInterval;
  }

  static inline thread_local InterruptScope* current = nullptr;

 private:
  void (*poll_)() = nullptr;
  const std::atomic<bool>* stop_ = nullptr;
  InterruptScope* outer_;
  size_t steps_ = 0;
  Clock::time_point next_poll_;
};

// Reports `steps` of work, and throws if the call is to stop.
inline void check_interrupt(size_t steps = InterruptScope::kStepsPerCheck) {
  if (InterruptScope* scope = InterruptScope::current) scope->count(steps);
}

// Calls body(start, end) for consecutive blocks of [first, last), with a check after each.
template <class Body>
void interruptible_blocks(size_t first, size_t last, Body body) {
  while (first < last) {
    const size_t count = std::min(last - first, InterruptScope::kStepsPerCheck);
    body(first, first + count);
    check_interrupt(count);
    first += count;
  }
}

// Calls body(i) for each i in [first, last).
template <class Body>
void interruptible_for(size_t first, size_t last, Body body) {
  interruptible_blocks(first, last, [&](size_t start, size_t end) {
    for (size_t i = start; i < end; ++i) body(i);
  });
}

// Touching new memory can take longer than the loop that uses it.
template <class T>
void interruptible_resize(std::vector<T>& items, size_t size) {
  items.reserve(size);
  interruptible_blocks(items.size(), size, [&](size_t, size_t end) { items.resize(end); });
  items.resize(size);
}

}  // namespace tfs
