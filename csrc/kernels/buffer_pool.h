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
  // It keeps at most `max_count` buffers, and `max_bytes` in all.
  BufferPool(size_t max_bytes, size_t max_count) : max_bytes_(max_bytes), max_count_(max_count) {}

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
    for (; kept_bytes_ > max_bytes_ || kept_.size() > max_count_; kept_.pop_front()) {
      kept_bytes_ -= kept_.front().size;
    }
  }

 private:
  size_t max_bytes_, max_count_;
  std::deque<Buffer> kept_;  // The latest last.
  size_t kept_bytes_ = 0;
};

}  // namespace tfs
