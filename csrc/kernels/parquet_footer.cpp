#include "parquet_footer.h"

namespace tfs {
namespace {

enum Type : unsigned {
  kStop,
  kTrue,
  kFalse,
  kByte,
  kInt16,
  kInt32,
  kInt64,
  kDouble,
  kBinary,
  kList,
  kSet,
  kMap,
  kStruct,
  kUuid,
};

constexpr uint64_t kRowGroupsField = 4;
constexpr int kMaxDepth = 64;
constexpr const char* kDamaged = "its footer is not valid Thrift";

struct ListHeader {
  unsigned type;
  uint64_t size;
};

// Passes over Thrift values without decoding them.
class Skipper {
 public:
  explicit Skipper(Span<const uint8_t> bytes) : bytes_(bytes) {}

  int64_t position() const { return static_cast<int64_t>(position_); }

  // Returns the type of a struct's next field, and changes `id` from the last field's to its own.
  unsigned field_header(uint64_t& id) {
    const unsigned header = byte();
    if ((header & 15) == kStop) return kStop;
    id = header >> 4 ? id + (header >> 4) : varint() >> 1;
    return header & 15;
  }

  ListHeader list_header() {
    const unsigned header = byte();
    return {header & 15, header >> 4 == 15 ? varint() : header >> 4};
  }

  // A field's boolean is part of its header, but one in a list takes a byte.
  void skip_field(unsigned type, int depth) {
    if (type != kTrue && type != kFalse) skip_value(type, depth);
  }

  void skip_value(unsigned type, int depth) {
    require(depth < kMaxDepth, kDamaged);
    switch (type) {
      case kTrue:
      case kFalse:
      case kByte:
        return skip_bytes(1);
      case kInt16:
      case kInt32:
      case kInt64:
        varint();
        return;
      case kDouble:
        return skip_bytes(8);
      case kUuid:
        return skip_bytes(16);
      case kBinary:
        return skip_bytes(varint());
      case kList:
      case kSet:
        return skip_list(depth);
      case kMap:
        return skip_map(depth);
      case kStruct:
        return skip_struct(depth);
      default:
        require(false, kDamaged);
    }
  }

 private:
  void skip_list(int depth) {
    const ListHeader list = list_header();
    for (uint64_t i = 0; i < list.size; ++i) skip_value(list.type, depth + 1);
  }

  void skip_map(int depth) {
    const uint64_t size = varint();
    const unsigned types = size > 0 ? byte() : 0;
    for (uint64_t i = 0; i < size; ++i) {
      skip_value(types >> 4, depth + 1);
      skip_value(types & 15, depth + 1);
    }
  }

  void skip_struct(int depth) {
    uint64_t id = 0;
    while (const unsigned type = field_header(id)) skip_field(type, depth + 1);
  }

  void skip_bytes(uint64_t count) {
    require(count <= bytes_.size - position_, kDamaged);
    position_ += static_cast<size_t>(count);
  }

  unsigned byte() {
    skip_bytes(1);
    return bytes_[position_ - 1];
  }

  uint64_t varint() {
    uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
      require(shift < 64, kDamaged);
      const unsigned next = byte();
      value |= uint64_t{next & 127} << shift;
      if (next < 128) return value;
    }
  }

  Span<const uint8_t> bytes_;
  size_t position_ = 0;
};

}  // namespace

std::vector<int64_t> find_row_groups(Span<const uint8_t> footer) {
  Skipper skipper(footer);
  uint64_t id = 0;
  for (;;) {
    const unsigned type = skipper.field_header(id);
    require(type != kStop, "its footer lists no row groups");
    if (id == kRowGroupsField && type == kList) break;
    skipper.skip_field(type, 0);
  }
  std::vector<int64_t> offsets{skipper.position()};
  const ListHeader groups = skipper.list_header();
  for (uint64_t i = 0; i < groups.size; ++i) {
    offsets.push_back(skipper.position());
    skipper.skip_value(kStruct, 0);
  }
  offsets.push_back(skipper.position());
  return offsets;
}

}  // namespace tfs
