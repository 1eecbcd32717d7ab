// A hash table in memory that several processes share. Entries are added, and never removed.
//
// It takes no lock, so a process that is killed leaves the others a table that works. The memory
// holds a header, the buckets and then the entries, and starts out as zeros.
#pragma once

#include <atomic>

#include "random.h"
#include "span.h"

namespace tfs {

class SharedTable {
  using Word = std::atomic<uint64_t>;
  static_assert(Word::is_always_lock_free && sizeof(Word) == sizeof(uint64_t));
  enum HeaderWord { kUsedBytes, kNumEntries, kFirstEntry, kHeaderWords };
  enum EntryWord { kNext, kGroup, kRow, kEntryWords };

 public:
  // An entry begins with this many bytes, which belong to the table.
  static constexpr size_t kEntryBytes = kEntryWords * sizeof(Word);

  // Returns how many bytes precede the entries.
  static size_t index_bytes(size_t num_buckets) {
    return (kHeaderWords + num_buckets) * sizeof(Word);
  }

  SharedTable(Span<uint64_t> memory, size_t num_buckets)
      : words_(reinterpret_cast<Word*>(memory.data)),
        size_(memory.size * sizeof(Word)),
        num_buckets_(num_buckets) {
    require(num_buckets > 0 && num_buckets < memory.size && index_bytes(num_buckets) <= size_,
            "the memory is too small for the buckets");
  }

  // The following return the offset of an entry in bytes, or 0 for none.

  uint64_t find(uint64_t group, uint64_t row) const {
    uint64_t offset = bucket(group, row);
    while (offset != 0 && (entry(offset)[kGroup] != group || entry(offset)[kRow] != row)) {
      offset = entry(offset)[kNext];
    }
    return offset;
  }

  uint64_t first_entry() const { return words_[kFirstEntry]; }

  // Takes room for an entry, if there is enough. The caller fills it, and then calls `publish`.
  uint64_t reserve(size_t bytes) {
    const size_t start = index_bytes(num_buckets_);
    if (bytes < kEntryBytes || bytes > size_) return 0;
    bytes += -bytes % sizeof(Word);
    uint64_t used = words_[kUsedBytes];
    do {
      if (used > size_ - start || bytes > size_ - start - used) return 0;
    } while (!words_[kUsedBytes].compare_exchange_weak(used, used + bytes));
    return start + used;
  }

  // Lets all processes find the entry, unless another one has been quicker with the same key.
  void publish(uint64_t offset, uint64_t group, uint64_t row) {
    Word* const added = entry(offset);
    added[kGroup] = group;
    added[kRow] = row;
    uint64_t next = bucket(group, row), none = 0;
    do {
      if (find(group, row) != 0) return;
      added[kNext] = next;
    } while (!bucket(group, row).compare_exchange_weak(next, offset));
    ++words_[kNumEntries];
    words_[kFirstEntry].compare_exchange_strong(none, offset);
  }

  uint64_t num_entries() const { return words_[kNumEntries]; }

 private:
  Word& bucket(uint64_t group, uint64_t row) const {
    return words_[kHeaderWords + multiply_high(subkey(group, row), num_buckets_)];
  }

  Word* entry(uint64_t offset) const {
    require(offset >= index_bytes(num_buckets_) && offset <= size_ - kEntryBytes &&
                offset % sizeof(Word) == 0,
            "an entry lies outside the table");
    return words_ + offset / sizeof(Word);
  }

  Word* words_;
  size_t size_, num_buckets_;
};

}  // namespace tfs
