// Makes Python ints, reusing those that their users have dropped, as CPython's zip does with
// tuples.
//
// Allocating and freeing an int is half of what an index costs. An int that only the pool still
// holds cannot be seen by anyone, so it can take a new value. That needs CPython's layout of ints:
// on other interpreters, and on versions that have not been tried, the pool only allocates.
#pragma once

#include <Python.h>

#include <cstdint>

#if PY_VERSION_HEX < 0x030E0000 && !defined(Py_GIL_DISABLED) && !defined(PYPY_VERSION) && \
    !defined(GRAALVM_PYTHON)
#define TFS_REUSE_INTS 1
#endif

namespace tfs::python {

// Zeroed memory is an empty pool.
class IntPool {
 public:
  // Returns a new reference. `turn` counts the calls, and picks the int to reuse.
  PyObject* make(int64_t value, [[maybe_unused]] uint64_t turn) {
#ifdef TFS_REUSE_INTS
    if (value > kLargestShared && value < int64_t{PyLong_BASE}) {
      PyObject*& slot = ints_[turn % kSize];
      if (slot != nullptr && Py_REFCNT(slot) == 1) {
        only_digit(slot) = static_cast<digit>(value);
      } else {
        Py_XSETREF(slot, PyLong_FromLongLong(value));
      }
      return Py_XNewRef(slot);
    }
#endif
    return PyLong_FromLongLong(value);
  }

  void clear() {
    for (PyObject*& slot : ints_) Py_CLEAR(slot);
  }

 private:
  static constexpr size_t kSize = 512;  // More than a usual batch, which keeps its ints alive.

#ifdef TFS_REUSE_INTS
  static constexpr int64_t kLargestShared = 256;  // CPython has one object for each up to here.

  static digit& only_digit(PyObject* number) {
#if PY_VERSION_HEX < 0x030C0000
    return reinterpret_cast<PyLongObject*>(number)->ob_digit[0];
#else
    return reinterpret_cast<PyLongObject*>(number)->long_value.ob_digit[0];
#endif
  }
#endif

  PyObject* ints_[kSize];
};

}  // namespace tfs::python
