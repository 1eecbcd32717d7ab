#include "dictionary.h"

#include <cstring>

#include "parallel.h"
#include "random.h"

namespace tfs {
namespace {

// A bijection for rows of up to 8 bytes, so those need no comparison beyond the hash.
uint64_t hash_row(const uint8_t* row, size_t width) {
  uint64_t hash = 0, word = 0;
  size_t at = 0;
  for (; at + 8 <= width; at += 8) {
    std::memcpy(&word, row + at, 8);
    hash = mix64(hash ^ word);
  }
  if (at == width) return hash;
  for (word = 0; at < width; ++at) word = word << 8 | row[at];
  return mix64(hash ^ word);
}

class Dictionary {
 public:
  Dictionary(const uint8_t* rows, size_t width) : rows_(rows), width_(width), slots_(1024) {}

  int64_t entry_of(size_t row) {
    const uint8_t* bytes = rows_ + row * width_;
    const uint64_t hash = hash_row(bytes, width_);
    Slot& slot = probe(hash, [&](const Slot& other) {
      return other.hash == hash &&
             (width_ <= 8 || std::memcmp(bytes, first_bytes(other.entry), width_) == 0);
    });
    if (slot.entry >= 0) return slot.entry;
    const auto entry = static_cast<int64_t>(first_rows_.size());
    slot = {hash, entry};
    first_rows_.push_back(static_cast<int64_t>(row));
    if (2 * first_rows_.size() > slots_.size()) grow();
    return entry;
  }

  std::vector<int64_t> take_first_rows() { return std::move(first_rows_); }

 private:
  struct Slot {
    uint64_t hash = 0;
    int64_t entry = -1;
  };

  const uint8_t* first_bytes(int64_t entry) const {
    return rows_ + static_cast<size_t>(first_rows_[static_cast<size_t>(entry)]) * width_;
  }

  template <class Matches>
  Slot& probe(uint64_t hash, Matches matches) {
    const size_t mask = slots_.size() - 1;
    size_t at = hash & mask;
    while (slots_[at].entry >= 0 && !matches(slots_[at])) at = (at + 1) & mask;
    return slots_[at];
  }

  void grow() {
    std::vector<Slot> old;
    interruptible_resize(old, 2 * slots_.size());
    old.swap(slots_);
    interruptible_for(0, old.size(), [&](size_t i) {
      if (old[i].entry >= 0) probe(old[i].hash, [](const Slot&) { return false; }) = old[i];
    });
  }

  const uint8_t* rows_;
  size_t width_;
  std::vector<Slot> slots_;
  std::vector<int64_t> first_rows_;
};

}  // namespace

std::vector<int64_t> number_rows(const uint8_t* rows, size_t width, Span<int64_t> entries,
                                 size_t max_threads) {
  const size_t workers = workers_for(entries.size, max_threads);
  std::vector<std::vector<int64_t>> found(workers);
  run_workers(workers, [&](size_t worker) {
    Dictionary dictionary(rows, width);
    const auto [first, last] = range_of_worker(entries.size, worker, workers);
    interruptible_for(first, last, [&](size_t row) { entries[row] = dictionary.entry_of(row); });
    found[worker] = dictionary.take_first_rows();
  });

  std::vector<int64_t> first_rows = std::move(found[0]);
  for (size_t worker = 1; worker < workers; ++worker) {
    const auto [first, last] = range_of_worker(entries.size, worker, workers);
    const auto earlier = static_cast<int64_t>(first_rows.size());
    for (int64_t& entry : entries.slice(first, last)) entry += earlier;
    first_rows.insert(first_rows.end(), found[worker].begin(), found[worker].end());
  }
  return first_rows;
}

}  // namespace tfs
