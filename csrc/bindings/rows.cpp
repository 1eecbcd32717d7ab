// Reading chosen rows of arrays.
#include "../kernels/rows.h"

#include <atomic>
#include <string_view>
#include <utility>

#include "arrays.h"
#include "module.h"
#include "pooled.h"

namespace tfs::python {
namespace {

// A loader passes a list, and making an array of it would cost as much as a small gather.
std::vector<int64_t> rows_in(const py::object& rows) {
  if (py::isinstance<py::array>(rows)) {
    const auto span = span_of<const int64_t>(py::reinterpret_borrow<py::array>(rows));
    return {span.begin(), span.end()};
  }
  if (!PyList_CheckExact(rows.ptr())) throw py::type_error("rows must be an array or a list");
  std::vector<int64_t> chosen(static_cast<size_t>(PyList_GET_SIZE(rows.ptr())));
  for (size_t i = 0; i < chosen.size(); ++i) {
    PyObject* row = PyList_GET_ITEM(rows.ptr(), static_cast<Py_ssize_t>(i));
    if (!PyLong_CheckExact(row)) throw py::type_error("rows must be ints");
    int overflow = 0;
    chosen[i] = PyLong_AsLongLongAndOverflow(row, &overflow);
    if (overflow != 0) throw py::type_error("rows must fit 64 bits");
  }
  return chosen;
}

// An array whose rows can be copied as bytes.
class Table {
 public:
  explicit Table(const py::handle& given) {
    if (!py::isinstance<py::array>(given)) throw py::type_error("a table must be an array");
    const auto table = py::reinterpret_borrow<py::array>(given);
    dtype_ = table.dtype();
    require(table.ndim() > 0 && (table.flags() & py::array::c_style) != 0 &&
                std::string_view("biufc").find(dtype_.kind()) != std::string_view::npos,
            "a table must be a contiguous array of numbers");
    shape_.assign(table.shape(), table.shape() + table.ndim());
    data_ = static_cast<const uint8_t*>(table.data());
    num_rows_ = static_cast<size_t>(shape_[0]);
    width_ = num_rows_ ? static_cast<size_t>(table.nbytes()) / num_rows_ : 0;
  }

  // Returns a new array for table[rows], and what to copy to fill it.
  std::pair<py::array, RowCopy> prepare(Span<const int64_t> rows, bool pooled) {
    shape_[0] = static_cast<py::ssize_t>(rows.size);
    if (width_ > 0 && rows.size > SIZE_MAX / width_) throw std::bad_alloc();
    const size_t size = rows.size * width_;
    py::array out = pooled ? pooled_array(dtype_, shape_, size) : py::array(dtype_, shape_);
    const RowCopy copy{data_, num_rows_, width_, rows, static_cast<uint8_t*>(out.mutable_data())};
    return {std::move(out), copy};
  }

  py::array copy_of_row(int64_t row) const {
    const uint8_t* from = data_ + place_of(row, num_rows_) * width_;
    py::array out(dtype_, std::vector<py::ssize_t>(shape_.begin() + 1, shape_.end()));
    std::memcpy(out.mutable_data(), from, width_);
    return out;
  }

  Span<const uint8_t> bytes() const { return {data_, num_rows_ * width_}; }

  bool has_rows_like(const Table& other) const {
    return dtype_.equal(other.dtype_) && std::equal(shape_.begin() + 1, shape_.end(),
                                                    other.shape_.begin() + 1, other.shape_.end());
  }

 private:
  py::dtype dtype_;
  std::vector<py::ssize_t> shape_;
  const uint8_t* data_;
  size_t num_rows_, width_;
};

// Returns wrap(table[rows]) for each table.
py::tuple take_rows(const py::tuple& tables, const py::object& rows, const py::object& wrap) {
  const auto chosen = rows_in(rows);
  py::tuple batch(tables.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    const auto prepared = Table(tables[i]).prepare({chosen.data(), chosen.size()}, false);
    const RowCopy& copy = prepared.second;
    without_gil([&] { gather_rows(copy.table, copy.num_rows, copy.width, copy.rows, copy.out); });
    batch[i] = wrap(prepared.first);
  }
  return batch;
}

// Returns wrap(table[row, ...].copy()) for each table. It keeps the GIL, since a row is short.
py::tuple take_row(const py::tuple& tables, int64_t row, const py::object& wrap) {
  py::tuple sample(tables.size());
  for (size_t i = 0; i < tables.size(); ++i) sample[i] = wrap(Table(tables[i]).copy_of_row(row));
  return sample;
}

// Returns a list for each table: table[batch] for each batch of `rows`, in an array of its own.
py::list take_batches(const py::tuple& tables, const py::array& rows, const py::array& offsets,
                      size_t threads) {
  const auto chosen = span_of<const int64_t>(rows);
  const OwnedGroups owned(offsets);
  const Groups batches = owned.over(chosen.size);
  std::vector<RowCopy> copies;
  py::list columns;
  for (const py::handle given : tables) {
    Table table(given);
    py::list column;
    for (size_t batch = 0; batch < batches.count(); ++batch) {
      const auto [out, copy] = table.prepare(batches.of(chosen, batch), true);
      column.append(out);
      copies.push_back(copy);
    }
    columns.append(column);
  }
  without_gil([&] { gather_all(copies, threads); });
  return columns;
}

// Returns an array whose row i is tables[owners[i]][rows[i]], or None if the tables' rows differ.
py::object take_from_tables(const py::tuple& tables, const py::array& owners,
                            const py::array& rows) {
  const auto chosen = span_of<const int64_t>(rows), which = span_of<const int64_t>(owners);
  require(tables.size() > 0 && which.size == chosen.size, "each row must have a table");
  Table first(tables[0]);
  std::vector<Span<const uint8_t>> all;
  for (const py::handle given : tables) {
    const Table table(given);
    if (!table.has_rows_like(first)) return py::none();
    require(py::len(given) > 0, "a table must have rows");
    all.push_back(table.bytes());
  }
  const auto prepared = first.prepare(chosen, true);
  const RowCopy& copy = prepared.second;
  if (copy.width == 0) return prepared.first;
  without_gil(
      [&] { gather_from_tables({all.data(), all.size()}, copy.width, which, chosen, copy.out); });
  return prepared.first;
}

// Returns items[rows] as an array, or None unless those are all ints of 64 bits.
py::object take_ints(const py::list& items, const py::array& rows) {
  const auto chosen = span_of<const int64_t>(rows);
  Output<int64_t> out(chosen.size);
  std::vector<PyObject*> picked(chosen.size);  // First all, so that the cache misses overlap.
  for (size_t i = 0, size = items.size(); i < chosen.size; ++i) {
    picked[i] = PyList_GET_ITEM(items.ptr(), static_cast<Py_ssize_t>(place_of(chosen[i], size)));
  }
  for (size_t i = 0; i < chosen.size; ++i) {
    if (!PyLong_CheckExact(picked[i])) return py::none();
    int overflow = 0;
    out.span[i] = PyLong_AsLongLongAndOverflow(picked[i], &overflow);
    if (overflow != 0) return py::none();
  }
  return std::move(out.array);
}

// Fills `out` with table[rows], for a table of bytes.
void copy_rows(const py::array& table, const py::array& rows, const py::array& out) {
  const auto from = span_of<const uint8_t>(table);
  const auto chosen = span_of<const int64_t>(rows);
  const auto to = span_of<uint8_t>(out);
  require(table.ndim() == 2 && table.shape(1) > 0, "the table must be a matrix of bytes");
  const auto width = static_cast<size_t>(table.shape(1));
  require(to.size / width >= chosen.size, "the output is too short");
  without_gil([&] { gather_rows(from.data, from.size / width, width, chosen, to.data); });
}

// Adds 1 to counts[row] for one row, or for each of an array's. Other processes may be adding to
// the same mapped counts at the same time.
void count_rows(const py::array& counts, const py::object& rows) {
  using Count = std::atomic<int64_t>;
  static_assert(sizeof(Count) == sizeof(int64_t) && Count::is_always_lock_free);
  const auto table = span_of<int64_t>(counts);
  const auto add = [&](int64_t row) {
    reinterpret_cast<Count&>(table[place_of(row, table.size)]).fetch_add(1);
  };
  if (py::isinstance<py::int_>(rows)) return add(rows.cast<int64_t>());
  for (const int64_t row : rows_in(rows)) add(row);
}

}  // namespace

void bind_rows(py::module_& module) {
  module.def("take_rows", take_rows, py::arg("tables"), py::arg("rows"), py::arg("wrap"));
  module.def("take_row", take_row, py::arg("tables"), py::arg("row"), py::arg("wrap"));
  module.def("count_rows", count_rows, array_arg("counts"), py::arg("rows"));
  module.def("take_batches", take_batches, py::arg("tables"), array_arg("rows"),
             array_arg("offsets"), py::arg("threads"));
  module.def("take_from_tables", take_from_tables, py::arg("tables"), array_arg("owners"),
             array_arg("rows"));
  module.def("take_ints", take_ints, py::arg("items"), array_arg("rows"));
  module.def("copy_rows", copy_rows, array_arg("table"), array_arg("rows"), array_arg("out"));
}

}  // namespace tfs::python
