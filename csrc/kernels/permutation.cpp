#include "permutation.h"

#include <numeric>

namespace tfs {
namespace {

// Up to here the halves are too narrow for a Feistel network to be uniform.
constexpr uint64_t kLargestTable = 4096;

// The top bit is set when `value`, taken as signed, lies outside [0, size).
TFS_INLINE uint64_t outside(uint64_t value, uint64_t size) { return value | (size - 1 - value); }

TFS_INLINE bool any_outside(const uint64_t* values, size_t count, uint64_t size) {
  uint64_t flags = 0;
  for (size_t i = 0; i < count; ++i) flags |= outside(values[i], size);
  return flags >> 63;
}

TFS_INLINE void encrypt_lanes(uint64_t* values, size_t count, uint64_t size, feistel::Shape shape,
                              const feistel::Keys* keys) {
  uint32_t high[feistel::kLanes], low[feistel::kLanes];
  uint64_t flags = 0;
  for (size_t i = 0; i < count; ++i) {
    flags |= outside(values[i], size);
    high[i] = shape.high_of(values[i]);
    low[i] = shape.low_of(values[i]);
  }
  require(flags >> 63 == 0, "a position lies outside the permutation");
  feistel::encrypt(
      high, low, count, *keys, [=](size_t) { return shape; }, [](size_t) { return 0u; });
  for (size_t i = 0; i < count; ++i) values[i] = shape.join(high[i], low[i]);
  if (!any_outside(values, count, size)) return;
  for (size_t i = 0; i < count; ++i) {
    if (values[i] >= size) values[i] = feistel::walk_into_range(values[i], size, shape, *keys, 0);
  }
}

TFS_INLINE void fill_run(uint64_t* out, size_t count, uint64_t position, uint64_t step) {
  for (size_t i = 0; i < count; ++i, position += step) out[i] = position;
}

uint64_t checked_size(int64_t size) {
  require(size > 0, "the size must be positive");
  return static_cast<uint64_t>(size);
}

}  // namespace

Permutation::Permutation(int64_t size, uint64_t key)
    : size_(checked_size(size)), shape_(feistel::Shape::covering(size_)), keys_(key) {
  if (size_ > kLargestTable) return;
  table_.resize(size_);
  std::iota(table_.begin(), table_.end(), uint16_t{0});
  Random(key).shuffle(Span<uint16_t>{table_.data(), table_.size()});
}

void Permutation::apply(Span<int64_t> positions) const {
  if (!table_.empty()) {
    for (auto& slot : positions) {
      const auto position = static_cast<uint64_t>(slot);
      require(position < size_, "a position lies outside the permutation");
      slot = table_[position];
    }
    return;
  }
  auto* values = reinterpret_cast<uint64_t*>(positions.data);
  for (size_t done = 0; done < positions.size; done += feistel::kLanes) {
    const size_t count = std::min(feistel::kLanes, positions.size - done);
    run_simd<encrypt_lanes>(values + done, count, size_, shape_, &keys_);
  }
}

void fill_positions(int64_t first, int64_t step, int64_t size, Span<int64_t> out) {
  const uint64_t modulus = checked_size(size);
  require(first >= 0 && step >= 0, "first and step must not be negative");
  const uint64_t stride = static_cast<uint64_t>(step) % modulus;
  uint64_t position = static_cast<uint64_t>(first) % modulus;
  auto* values = reinterpret_cast<uint64_t*>(out.data);
  if (stride == 0 || (modulus - 1 - position) / stride + 1 >= out.size) {
    return run_simd<fill_run>(values, out.size, position, stride);
  }
  for (size_t i = 0; i < out.size; ++i) {
    values[i] = position;
    position += stride;
    if (position >= modulus) position -= modulus;
  }
}

}  // namespace tfs
