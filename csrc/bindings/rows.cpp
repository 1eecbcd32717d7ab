// Reading chosen rows of arrays.
#include "../kernels/rows.h"

#include <string_view>

#include "arrays.h"
#include "module.h"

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

py::array take_from(const py::array& table, Span<const int64_t> rows) {
  const py::dtype dtype = table.dtype();
  require(table.ndim() > 0 && (table.flags() & py::array::c_style) != 0 &&
              std::string_view("biufc").find(dtype.kind()) != std::string_view::npos,
          "a table must be a contiguous array of numbers");
  std::vector<py::ssize_t> shape(table.shape(), table.shape() + table.ndim());
  const auto num_rows = static_cast<size_t>(shape[0]);
  const size_t width = num_rows ? static_cast<size_t>(table.nbytes()) / num_rows : 0;
  shape[0] = static_cast<py::ssize_t>(rows.size);
  py::array out(dtype, std::move(shape));
  const auto* from = static_cast<const uint8_t*>(table.data());
  auto* to = static_cast<uint8_t*>(out.mutable_data());
  without_gil([&] { gather_rows(from, num_rows, width, rows, to); });
  return out;
}

// Returns wrap(table[rows]) for each table.
py::tuple take_rows(const py::tuple& tables, const py::object& rows, const py::object& wrap) {
  const auto chosen = rows_in(rows);
  py::tuple batch(tables.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    if (!py::isinstance<py::array>(tables[i])) throw py::type_error("a table must be an array");
    batch[i] = wrap(take_from(tables[i], {chosen.data(), chosen.size()}));
  }
  return batch;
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

}  // namespace

void bind_rows(py::module_& module) {
  module.def("take_rows", take_rows, py::arg("tables"), py::arg("rows"), py::arg("wrap"));
  module.def("copy_rows", copy_rows, array_arg("table"), array_arg("rows"), array_arg("out"));
}

}  // namespace tfs::python
