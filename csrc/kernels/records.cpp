#include "records.h"

#include <algorithm>
#include <cstring>

#include "simd.h"

namespace tfs {
namespace {

constexpr size_t kLengthBytes = 8;
constexpr size_t kCountBytes = 4;

uint64_t little_endian(const uint8_t* bytes, size_t width) {
  uint64_t value = 0;
  for (size_t i = width; i-- > 0;) value = value << 8 | bytes[i];
  return value;
}

uint64_t big_endian(const uint8_t* bytes, size_t width) {
  uint64_t value = 0;
  for (size_t i = 0; i < width; ++i) value = value << 8 | bytes[i];
  return value;
}

TFS_INLINE uint64_t little_endian_word(const uint8_t* bytes) {
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
  return little_endian(bytes, 8);
#else
  uint64_t word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
#endif
}

TFS_INLINE int64_t sign_extended(uint64_t word, size_t width) {
  const size_t spare_bits = 64 - 8 * width;
  return static_cast<int64_t>(word << spare_bits) >> spare_bits;
}

TFS_INLINE size_t width_at(unsigned four_codes, size_t place) {
  return size_t{1} << (four_codes >> (6 - 2 * place) & 3);
}

// Takes the next value, and the length before it, off the front of `rest`.
Extent take_value(Bytes file, Extent& rest, uint64_t (*read_length)(const uint8_t*, size_t)) {
  const Bytes bytes = bytes_at(file, rest);
  require(bytes.size >= kLengthBytes, "a record is missing or cut short");
  const uint64_t length = read_length(bytes.data, kLengthBytes);
  require(length <= bytes.size - kLengthBytes, "a record is longer than the space it has");
  const int64_t start = rest.start + static_cast<int64_t>(kLengthBytes);
  rest.start = start + static_cast<int64_t>(length);
  return {start, rest.start};
}

template <class T>
void unpack(Bytes packed, Span<T> out) {
  require(packed_count(packed) == out.size, "a packed array changed while it was read");
  const uint8_t* codes = packed.data + kCountBytes;
  const uint8_t* next = codes + (out.size + 3) / 4;
  const uint8_t* const end = packed.end();
  size_t i = 0, widths_seen = 0;
  // While four whole words remain, load words and shift: no branch depends on the data.
  for (; i + 4 <= out.size && end - next >= 32; i += 4) {
    const unsigned four_codes = codes[i / 4];
    for (size_t place = 0; place < 4; ++place) {
      const size_t width = width_at(four_codes, place);
      out[i + place] = static_cast<T>(sign_extended(little_endian_word(next), width));
      next += width;
      widths_seen |= width;
    }
  }
  for (; i < out.size; ++i) {
    const size_t width = width_at(codes[i / 4], i % 4);
    require(width <= static_cast<size_t>(end - next), "a packed array is cut short");
    out[i] = static_cast<T>(sign_extended(little_endian(next, width), width));
    next += width;
    widths_seen |= width;
  }
  require(next == end, "a packed array has bytes left over");
  require(widths_seen < 2 * sizeof(T), "a packed integer is wider than its type");
}

}  // namespace

Bytes bytes_at(Bytes file, Extent extent) {
  require(0 <= extent.start && extent.start <= extent.stop &&
              static_cast<uint64_t>(extent.stop) <= file.size,
          "a record lies outside the file");
  return file.slice(static_cast<size_t>(extent.start), static_cast<size_t>(extent.stop));
}

void scan_records(Bytes file, Extent area, Span<Extent> records) {
  for (Extent& record : records) record = take_value(file, area, little_endian);
}

void split_fields(Bytes file, Span<const Extent> records, size_t num_fields, Span<Extent> fields) {
  require(fields.size == num_fields * records.size, "fields has the wrong length");
  for (size_t r = 0; r < records.size; ++r) {
    Extent rest = records[r];
    for (size_t f = 0; f < num_fields; ++f) {
      fields[f * records.size + r] = take_value(file, rest, big_endian);
    }
    require(rest.start == rest.stop, "a record has bytes left over");
  }
}

void join_values(Bytes file, Span<const Extent> values, Span<uint8_t> out) {
  size_t filled = 0;
  for (const Extent value : values) {
    const Bytes bytes = bytes_at(file, value);
    require(bytes.size <= out.size - filled, "the values overflow their array");
    std::copy(bytes.begin(), bytes.end(), out.data + filled);
    filled += bytes.size;
  }
  require(filled == out.size, "the values do not fill their array");
}

size_t packed_count(Bytes packed) {
  require(packed.size >= kCountBytes, "a packed array is cut short");
  const uint64_t count = big_endian(packed.data, kCountBytes);
  require(count + (count + 3) / 4 <= packed.size - kCountBytes, "a packed array is cut short");
  return static_cast<size_t>(count);
}

void unpack_integers(Bytes packed, Span<int32_t> out) { unpack(packed, out); }
void unpack_integers(Bytes packed, Span<int64_t> out) { unpack(packed, out); }

}  // namespace tfs
