// Memory maps that keep no file open. Before 3.13, Python's own hold a descriptor each.
#include "module.h"

#ifdef _WIN32
void tfs::python::bind_memory_map(pybind11::module_&) {}
#else
#include <sys/mman.h>

namespace tfs::python {
namespace py = pybind11;

struct MemoryMap {
  MemoryMap(int descriptor, size_t length, bool is_writable) : size(length), writable(is_writable) {
    start = mmap(nullptr, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, descriptor, 0);
    if (start != MAP_FAILED) return;
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
  MemoryMap(const MemoryMap&) = delete;
  ~MemoryMap() { munmap(start, size); }

  void* start;
  size_t size;
  bool writable;
};

void bind_memory_map(py::module_& module) {
  py::class_<MemoryMap>(module, "MemoryMap", py::buffer_protocol(), py::module_local())
      .def(py::init<int, size_t, bool>())
      .def_buffer([](MemoryMap& map) {
        const auto size = static_cast<py::ssize_t>(map.size);
        return py::buffer_info(static_cast<uint8_t*>(map.start), size, !map.writable);
      });
}

}  // namespace tfs::python
#endif
