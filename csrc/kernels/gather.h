// out[i] = values[indices[i]], bounds-checked, with the cache misses overlapped.
#pragma once

#include "parallel.h"
#include "simd.h"

namespace tfs {

template <class T>
void gather(Span<const T> values, Span<const int64_t> indices, Span<T> out, size_t max_threads) {
  constexpr size_t kLookAhead = 32;
  const size_t workers = workers_for(indices.size, max_threads);
  run_workers(workers, [=](size_t worker) {
    // Locals, because a store through `out` could otherwise alias the captures.
    const Range own = range_of_worker(indices.size, worker, workers);
    const auto from = values;
    const int64_t* at = indices.data;
    T* to = out.data;
    interruptible_for(own.first, own.last, [=, last = own.last](size_t i) {
      if (i + kLookAhead < last) prefetch(from.data, static_cast<uint64_t>(at[i + kLookAhead]));
      const auto index = static_cast<uint64_t>(at[i]);
      if (index >= from.size) throw std::out_of_range("an index lies outside the array");
      to[i] = from[index];
    });
  });
}

}  // namespace tfs
