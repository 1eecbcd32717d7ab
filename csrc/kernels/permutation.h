// A keyed permutation of [0, size), in constant memory and with any position at once.
#pragma once

#include <vector>

#include "feistel.h"
#include "span.h"

namespace tfs {

class Permutation {
 public:
  Permutation(int64_t size, uint64_t key);

  // Replaces each position by the value that stands there.
  void apply(Span<int64_t> positions) const;

 private:
  uint64_t size_;
  feistel::Shape shape_;
  feistel::Keys keys_;
  std::vector<uint16_t> table_;  // The whole permutation, for small sizes.
};

// out[i] = (first + i * step) mod size, without overflow.
void fill_positions(int64_t first, int64_t step, int64_t size, Span<int64_t> out);

}  // namespace tfs
