// A loop shape for histograms and scatters.
//
// Where the processor must not speculate past stores, as in many virtual machines, a load waits
// for the addresses of all earlier stores. Doing a batch's loads before its stores hides that wait,
// and makes such loops two to four times faster.
#pragma once

#include <cstddef>
#include <utility>

#include "interrupt.h"
#include "simd.h"

namespace tfs {
namespace detail {

template <class Load, class Update, class Store, size_t... Lane>
TFS_INLINE void run_batch(size_t first, Load& load, Update& update, Store& store,
                          std::index_sequence<Lane...>) {
  size_t values[] = {load(first + Lane)...};
  ((values[Lane] = update(values[Lane])), ...);
  (store(first + Lane, values[Lane]), ...);
}

}  // namespace detail

// Has the effect of store(i, update(load(i))) for each i in [first, last), provided that the three
// steps touch different memory.
template <class Load, class Update, class Store>
TFS_INLINE void in_batches(size_t first, size_t last, Load load, Update update, Store store) {
  constexpr size_t kBatch = 8;
  while (first + kBatch <= last) {
    const size_t end = std::min(last, first + InterruptScope::kStepsPerCheck);
    check_interrupt(end - first);
    for (; first + kBatch <= end; first += kBatch) {
      detail::run_batch(first, load, update, store, std::make_index_sequence<kBatch>{});
    }
  }
  for (; first < last; ++first) store(first, update(load(first)));
}

template <class Load, class Store>
TFS_INLINE void in_batches(size_t first, size_t last, Load load, Store store) {
  in_batches(first, last, load, [](size_t value) { return value; }, store);
}

}  // namespace tfs
