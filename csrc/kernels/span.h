// A pointer and a length: all that a kernel knows about an array.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace tfs {

template <class T>
struct Span {
  T* data = nullptr;
  size_t size = 0;

  T& operator[](size_t i) const { return data[i]; }
  T* begin() const { return data; }
  T* end() const { return data + size; }
  Span slice(size_t first, size_t last) const { return {data + first, last - first}; }
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Cuts a flat array into groups: group g is [offsets[g], offsets[g + 1]).
class Groups {
 public:
  Groups(Span<const int64_t> offsets, size_t total) : offsets_(offsets) {
    require(offsets.size > 0 && offsets[0] == 0 &&
                static_cast<uint64_t>(offsets[offsets.size - 1]) == total,
            "offsets must run from 0 to the length of the array");
    for (size_t g = 1; g < offsets.size; ++g) {
      require(offsets[g - 1] <= offsets[g], "offsets must not decrease");
    }
  }

  size_t count() const { return offsets_.size - 1; }
  size_t total() const { return start(count()); }
  size_t start(size_t group) const { return static_cast<size_t>(offsets_[group]); }
  size_t size(size_t group) const { return start(group + 1) - start(group); }
  Span<const int64_t> offsets() const { return offsets_; }

  template <class T>
  Span<T> of(Span<T> flat, size_t group) const {
    return flat.slice(start(group), start(group + 1));
  }

 private:
  Span<const int64_t> offsets_;
};

}  // namespace tfs
