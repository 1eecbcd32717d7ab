// The index of a cache that workers share.
#include "../kernels/shared_table.h"

#include "arrays.h"
#include "module.h"

namespace tfs::python {
namespace {

py::array find_rows(const SharedTable& table, uint64_t group, const py::array& rows) {
  const auto wanted = span_of<const int64_t>(rows);
  Output<int64_t> offsets(wanted.size);
  for (size_t i = 0; i < wanted.size; ++i) {
    offsets.span[i] = static_cast<int64_t>(table.find(group, static_cast<uint64_t>(wanted[i])));
  }
  return offsets.array;
}

}  // namespace

void bind_shared_table(py::module_& module) {
  py::class_<SharedTable>(module, "SharedTable")
      .def(py::init([](const py::array& memory, size_t num_buckets) {
             return SharedTable(span_of<uint64_t>(memory), num_buckets);
           }),
           array_arg("memory"), py::arg("num_buckets"), py::keep_alive<1, 2>())
      .def_readonly_static("ENTRY_BYTES", &SharedTable::kEntryBytes)
      .def_static("index_bytes", &SharedTable::index_bytes)
      .def("find", &SharedTable::find)
      .def("find_rows", find_rows)
      .def("first_entry", &SharedTable::first_entry)
      .def("reserve", &SharedTable::reserve)
      .def("publish", &SharedTable::publish)
      .def("num_entries", &SharedTable::num_entries);
}

}  // namespace tfs::python
