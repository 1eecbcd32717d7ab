// The records of a MindRecord file. An array of extents is int64, with a last axis of (start,
// stop).
#include "../kernels/records.h"

#include "arrays.h"
#include "module.h"

namespace tfs::python {
namespace {

template <class Word>
auto as_extents(Span<Word> words) {
  using Pair = std::conditional_t<std::is_const_v<Word>, const Extent, Extent>;
  static_assert(sizeof(Extent) == 2 * sizeof(int64_t));
  require(words.size % 2 == 0, "extents must be pairs");
  return Span<Pair>{reinterpret_cast<Pair*>(words.data), words.size / 2};
}

Span<const Extent> extents_of(const py::array& array) {
  return as_extents(span_of<const int64_t>(array));
}

py::array find_records(const py::array& file, int64_t start, int64_t stop, size_t count) {
  const auto bytes = span_of<const uint8_t>(file);
  const Extent area{start, stop};
  require(count <= bytes_at(bytes, area).size / 8, "a page is too small for its rows");
  Output<int64_t> records(2 * count);
  without_gil([&] { scan_records(bytes, area, as_extents(records.span)); });
  return records.array.reshape({count, size_t{2}});
}

py::array find_fields(const py::array& file, const py::array& records, uint16_t num_fields) {
  const auto bytes = span_of<const uint8_t>(file);
  const auto extents = extents_of(records);
  for (const Extent record : extents) {
    require(num_fields <= bytes_at(bytes, record).size / 8, "a record is missing or cut short");
  }
  Output<int64_t> fields(2 * extents.size * num_fields);
  without_gil([&] { split_fields(bytes, extents, num_fields, as_extents(fields.span)); });
  return fields.array.reshape({size_t{num_fields}, extents.size, size_t{2}});
}

// Returns the values' bytes end to end, and how many items of `item_size` each value has.
py::tuple read_plain(const py::array& file, const py::array& values, size_t item_size) {
  const auto bytes = span_of<const uint8_t>(file);
  const auto extents = extents_of(values);
  require(item_size > 0, "item_size must be positive");
  Output<int64_t> counts(extents.size);
  size_t total = 0;
  for (size_t v = 0; v < extents.size; ++v) {
    const size_t size = bytes_at(bytes, extents[v]).size;
    require(size % item_size == 0, "an array ends within a number");
    counts.span[v] = static_cast<int64_t>(size / item_size);
    total += size;
  }
  Output<uint8_t> out(total);
  without_gil([&] { join_values(bytes, extents, out.span); });
  return py::make_tuple(out.array, counts.array);
}

template <class T>
py::tuple read_packed_as(Bytes file, Span<const Extent> values) {
  Output<int64_t> counts(values.size);
  size_t total = 0;
  without_gil([&] {
    for (size_t v = 0; v < values.size; ++v) {
      const size_t count = packed_count(bytes_at(file, values[v]));
      require(count <= SIZE_MAX - total, "the arrays are too long");
      counts.span[v] = static_cast<int64_t>(count);
      total += count;
    }
  });
  Output<T> out(total);
  without_gil([&] {
    size_t first = 0;
    for (size_t v = 0; v < values.size; ++v) {
      const size_t last = first + static_cast<size_t>(counts.span[v]);
      unpack_integers(bytes_at(file, values[v]), out.span.slice(first, last));
      first = last;
    }
  });
  return py::make_tuple(out.array, counts.array);
}

// Returns the values' integers end to end, and how many each value has.
py::tuple read_packed(const py::array& file, const py::array& values, size_t item_size) {
  require(item_size == 4 || item_size == 8, "item_size must be 4 or 8");
  const auto read = item_size == 4 ? read_packed_as<int32_t> : read_packed_as<int64_t>;
  return read(span_of<const uint8_t>(file), extents_of(values));
}

}  // namespace

void bind_records(py::module_& module) {
  const py::arg file = array_arg("file"), values = array_arg("values"), item_size("item_size");
  module.def("find_records", find_records, file, py::arg("start"), py::arg("stop"),
             py::arg("count"));
  module.def("find_fields", find_fields, file, array_arg("records"), py::arg("num_fields"));
  module.def("read_plain", read_plain, file, values, item_size);
  module.def("read_packed", read_packed, file, values, item_size);
}

}  // namespace tfs::python
