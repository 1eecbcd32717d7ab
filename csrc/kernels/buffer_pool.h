// Keeps some freed buffers for the next batches. malloc would hand many that are freed together
// back to the system, and faulting their pages in again takes as long as filling them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <iterator>
#include <memory>

namespace tfs {

struct Buffer {
  std::unique_ptr<uint8_t[]> bytes;
  size_t size;
};

// For one thread at a time.
class BufferPool {
 public:
  // malloc serves smaller buffers well, and a larger one would push all others out.
  static bool serves(size_t size) { return size >= kMinBuffer && size <= kMaxKept / 2; }

  // Returns at least `size` bytes, and at most a quarter more.
  Buffer take(size_t size) {
    for (auto kept = kept_.rbegin(); kept != kept_.rend(); ++kept) {
      if (kept->size < size || kept->size > size + size / 4) continue;
      Buffer buffer = std::move(*kept);
      kept_.erase(std::next(kept).base());
      kept_bytes_ -= buffer.size;
      return buffer;
    }
    return {std::unique_ptr<uint8_t[]>(new uint8_t[size]), size};
  }

  void give_back(Buffer buffer) {
    kept_bytes_ += buffer.size;
    kept_.push_back(std::move(buffer));
    for (; kept_bytes_ > kMaxKept; kept_.pop_front()) kept_bytes_ -= kept_.front().size;
  }

 private:
  static constexpr size_t kMinBuffer = size_t{1} << 15, kMaxKept = size_t{32} << 20;

  std::deque<Buffer> kept_;  // The latest last.
  size_t kept_bytes_ = 0;
};

}  // namespace tfs
