// Arrays for batches, whose memory is used again once they are freed.
#pragma once

#include <memory>
#include <utility>

#include "../kernels/buffer_pool.h"
#include "arrays.h"

namespace tfs::python {

// Returns the pool for an array of `size` bytes, or null. The pools are guarded by the GIL, and are
// never destroyed, since a batch may outlive the module.
inline BufferPool* pool_for(size_t size, bool may_be_large) {
  constexpr size_t kMinBytes = size_t{1} << 15;  // malloc serves smaller arrays well.
  constexpr size_t kPoolBytes = size_t{32} << 20, kMaxLargeBytes = size_t{256} << 20;
  static auto* const usual = new BufferPool(kPoolBytes, SIZE_MAX);
  // A large array would push all others out, so those have a pool of their own. A loop holds one
  // batch while the next is made, so two buffers are enough.
  static auto* const large = new BufferPool(kMaxLargeBytes, 2);
  if (size <= kPoolBytes / 2) return size >= kMinBytes ? usual : nullptr;
  return may_be_large && size < kMaxLargeBytes ? large : nullptr;
}

// `size` is the array's, in bytes. With `may_be_large`, a large batch is pooled too.
inline py::array pooled_array(const py::dtype& dtype, const std::vector<py::ssize_t>& shape,
                              size_t size, bool may_be_large = false) {
  BufferPool* const pool = pool_for(size, may_be_large);
  if (pool == nullptr) return py::array(dtype, shape);
  constexpr size_t kAlignment = 64;  // So that no vector is stored across two cache lines.
  using Loan = std::pair<BufferPool*, Buffer>;
  auto loan = std::make_unique<Loan>(pool, pool->take(size + kAlignment));
  const py::capsule owner(loan.get(), [](void* freed) {
    const std::unique_ptr<Loan> ended(static_cast<Loan*>(freed));
    ended->first->give_back(std::move(ended->second));
  });
  uint8_t* bytes = loan.release()->second.bytes.get();
  return py::array(dtype, shape, bytes + -reinterpret_cast<uintptr_t>(bytes) % kAlignment, owner);
}

}  // namespace tfs::python
