// Arrays for batches, whose memory is used again once they are freed.
#pragma once

#include <memory>
#include <utility>

#include "../kernels/buffer_pool.h"
#include "arrays.h"

namespace tfs::python {

// Guarded by the GIL. It is never destroyed, since a batch may outlive the module.
inline BufferPool& pool() {
  static auto* const pool = new BufferPool;
  return *pool;
}

// `size` is the array's, in bytes.
inline py::array pooled_array(const py::dtype& dtype, const std::vector<py::ssize_t>& shape,
                              size_t size) {
  if (!BufferPool::serves(size)) return py::array(dtype, shape);
  constexpr size_t kAlignment = 64;  // So that no vector is stored across two cache lines.
  auto buffer = std::make_unique<Buffer>(pool().take(size + kAlignment));
  const py::capsule owner(buffer.get(), [](void* freed) {
    pool().give_back(std::move(*std::unique_ptr<Buffer>(static_cast<Buffer*>(freed))));
  });
  uint8_t* bytes = buffer.release()->bytes.get();
  return py::array(dtype, shape, bytes + -reinterpret_cast<uintptr_t>(bytes) % kAlignment, owner);
}

}  // namespace tfs::python
