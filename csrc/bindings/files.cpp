// Blocks of rows, Parquet footers, and the text and lists in Arrow's buffers.
#include <string_view>

#include "../kernels/blocks.h"
#include "../kernels/parquet_footer.h"
#include "../kernels/rows.h"
#include "arrays.h"
#include "module.h"

namespace tfs::python {
namespace {

py::tuple locate(const py::array& starts, const py::array& rows) {
  const auto chosen = span_of<const int64_t>(rows);
  Output<int64_t> owners(chosen.size), within(chosen.size);
  py::list blocks;
  for (const int64_t block :
       locate_rows(span_of<const int64_t>(starts), chosen, owners.span, within.span)) {
    blocks.append(block);
  }
  return py::make_tuple(blocks, owners.array, within.array);
}

py::array row_group_offsets(const py::array& footer) {
  const auto bytes = span_of<const uint8_t>(footer);
  const auto offsets = without_gil([&] { return find_row_groups(bytes); });
  Output<int64_t> out(offsets.size());
  std::copy(offsets.begin(), offsets.end(), out.span.begin());
  return std::move(out.array);
}

// A column whose rows differ in length, given as (offsets, data, codes). Entry e is
// data[offsets[e]:offsets[e + 1]]. Row r has entry codes[r], or entry r if codes is None.
class Entries {
 public:
  explicit Entries(const py::handle& given) {
    const auto arrays = given.cast<py::tuple>();
    require(arrays.size() == 3, "a part must be offsets, data and codes");
    offsets_ = span_of<const int64_t>(as_array(arrays[0]));
    data_ = span_of<const uint8_t>(as_array(arrays[1]));
    require(offsets_.size > 0, "offsets must not be empty");
    has_codes_ = !arrays[2].is_none();
    if (has_codes_) codes_ = span_of<const int64_t>(as_array(arrays[2]));
  }

  // Returns the bytes of a row. A null, whose code is negative, has no `data`.
  Span<const uint8_t> at(int64_t row) const {
    const int64_t code = has_codes_ ? codes_[place_of(row, codes_.size)] : row;
    if (has_codes_ && code < 0) return {};
    const size_t entry = place_of(code, offsets_.size - 1);
    const auto start = static_cast<size_t>(offsets_[entry]);
    const auto stop = static_cast<size_t>(offsets_[entry + 1]);
    require(start <= stop && stop <= data_.size, "an entry lies outside its buffer");
    static constexpr uint8_t kNothing = 0;
    return start < stop ? data_.slice(start, stop) : Span<const uint8_t>{&kNothing, 0};
  }

 private:
  static py::array as_array(const py::handle& given) {
    if (!py::isinstance<py::array>(given)) throw py::type_error("a part must hold arrays");
    return py::reinterpret_borrow<py::array>(given);
  }

  Span<const int64_t> offsets_, codes_;
  Span<const uint8_t> data_;
  bool has_codes_;
};

// Returns a list whose item i is make(row rows[i] of parts[owners[i]]), or None for a null.
template <class Make>
py::list take_each(const py::tuple& parts, const py::array& owners, const py::array& rows,
                   Make make) {
  const auto chosen = span_of<const int64_t>(rows), which = span_of<const int64_t>(owners);
  require(which.size == chosen.size, "each row must have a part");
  std::vector<Entries> columns;
  for (const py::handle part : parts) columns.emplace_back(part);
  std::vector<Span<const uint8_t>> entries(chosen.size);
  for (size_t i = 0; i < entries.size(); ++i) {
    entries[i] = columns[place_of(which[i], columns.size())].at(chosen[i]);
  }
  constexpr size_t kLead = 2;
  py::list out(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto later = entries[std::min(i + kLead, entries.size() - 1)];
    for (size_t at = 0; at < std::min(later.size, kWideRow); at += kCacheLine) {
      prefetch_far(later.data, at);
    }
    py::object item = entries[i].data == nullptr ? py::none() : py::object(make(entries[i]));
    PyList_SET_ITEM(out.ptr(), static_cast<Py_ssize_t>(i), item.release().ptr());
  }
  return out;
}

py::list take_texts(const py::tuple& parts, const py::array& owners, const py::array& rows,
                    bool as_bytes) {
  return take_each(parts, owners, rows, [&](Span<const uint8_t> bytes) -> py::object {
    const auto* text = reinterpret_cast<const char*>(bytes.data);
    if (as_bytes) return py::bytes(text, bytes.size);
    return py::str(text, bytes.size);
  });
}

// Each entry becomes a new one-dimensional array of `dtype`.
py::list take_lists(const py::tuple& parts, const py::array& owners, const py::array& rows,
                    const py::dtype& dtype) {
  require(std::string_view("biuf").find(dtype.kind()) != std::string_view::npos,
          "dtype must be a type of numbers");
  const auto item_size = static_cast<size_t>(dtype.itemsize());
  return take_each(parts, owners, rows, [&](Span<const uint8_t> bytes) {
    require(bytes.size % item_size == 0, "a list ends within a number");
    py::array numbers(dtype, {bytes.size / item_size}, {item_size});
    std::copy(bytes.begin(), bytes.end(), static_cast<uint8_t*>(numbers.mutable_data()));
    return numbers;
  });
}

}  // namespace

void bind_files(py::module_& module) {
  module.def("locate_rows", locate, array_arg("starts"), array_arg("rows"));
  module.def("find_row_groups", row_group_offsets, array_arg("footer"));
  module.def("take_lists", take_lists, py::arg("parts"), array_arg("owners"), array_arg("rows"),
             py::arg("dtype"));
  module.def("take_texts", take_texts, py::arg("parts"), array_arg("owners"), array_arg("rows"),
             py::arg("as_bytes"));
}

}  // namespace tfs::python
