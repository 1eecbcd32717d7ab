// Between NumPy arrays and spans. Nothing is converted: an array of another kind is refused.
#pragma once

#include <pybind11/gil_safe_call_once.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <type_traits>
#include <vector>

#include "../kernels/interrupt.h"
#include "../kernels/span.h"

namespace tfs::python {

namespace py = pybind11;

// Names an array argument, and turns implicit conversion off.
inline py::arg array_arg(const char* name) { return py::arg(name).noconvert(); }

template <class T>
bool holds(const py::array& array) {
  return py::isinstance<py::array_t<T>>(array);
}

// The elements of a C-contiguous, aligned array of T, which must be writable unless T is const.
template <class T>
Span<T> span_of(const py::array& array) {
  if (!holds<std::remove_const_t<T>>(array)) throw py::type_error("an array has the wrong dtype");
  require((array.flags() & py::array::c_style) != 0, "an array is not contiguous");
  require(std::is_const_v<T> || array.writeable(), "an array is read-only");
  if (array.size() == 0) return {};
  require(reinterpret_cast<uintptr_t>(array.data()) % alignof(T) == 0, "an array is not aligned");
  return {static_cast<T*>(const_cast<void*>(array.data())), static_cast<size_t>(array.size())};
}

// Offsets, copied so that no other thread can change them after they were checked.
class OwnedGroups {
 public:
  explicit OwnedGroups(const py::array& offsets) {
    const auto span = span_of<const int64_t>(offsets);
    require(span.size > 0, "offsets must not be empty");
    offsets_.assign(span.begin(), span.end());
  }

  size_t total() const { return static_cast<size_t>(offsets_.back()); }
  Groups over(size_t total) const { return {{offsets_.data(), offsets_.size()}, total}; }
  Groups groups() const { return over(total()); }

 private:
  std::vector<int64_t> offsets_;
};

// A new one-dimensional array, and its elements for a kernel to fill.
template <class T>
struct Output {
  explicit Output(size_t size) : array(checked(size)), span(span_of<T>(array)) {}

  py::array_t<T> array;
  Span<T> span;

 private:
  static py::ssize_t checked(size_t size) {
    if (size > static_cast<size_t>(PY_SSIZE_T_MAX) / sizeof(T)) throw std::bad_alloc();
    return static_cast<py::ssize_t>(size);
  }
};

inline bool in_main_thread() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<unsigned long> main_thread;
  main_thread.call_once_and_store_result([] {
    const auto thread = py::module_::import("threading").attr("main_thread")();
    return thread.attr("ident").cast<unsigned long>();
  });
  return PyThread_get_thread_ident() == main_thread.get_stored();
}

inline void run_signal_handlers() {
  py::gil_scoped_acquire acquired;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// Runs a kernel. What a signal handler raises meanwhile, such as KeyboardInterrupt, ends it.
template <class Work>
auto without_gil(Work work) {
  // Other threads run no handlers, and must not ask for the GIL while Python shuts down.
  const InterruptScope scope(in_main_thread() ? run_signal_handlers : nullptr);
  py::gil_scoped_release released;
  return work();
}

// Calls visit(span) with the array's elements, typed as the first of the types that it holds.
template <class T, class... Others, class Visit>
py::object visit_array(const py::array& array, Visit visit) {
  if constexpr (sizeof...(Others) > 0) {
    if (!holds<T>(array)) return visit_array<Others...>(array, visit);
  }
  return visit(span_of<const T>(array));
}

template <class Visit>
py::object visit_integers(const py::array& array, Visit visit) {
  return visit_array<int64_t, int32_t, int16_t, int8_t, uint64_t, uint32_t, uint16_t, uint8_t>(
      array, visit);
}

template <class Visit>
py::object visit_codes(const py::array& array, Visit visit) {
  return visit_array<uint8_t, uint16_t, uint32_t>(array, visit);
}

template <class SpanType>
using ElementOf = std::remove_const_t<std::remove_pointer_t<decltype(SpanType::data)>>;

}  // namespace tfs::python
