// BlockIterator(blocks, counter) yields the elements of an iterator of blocks as Python ints, and
// counts them in counter[0]. A block is a pair of int64 arrays (positions, table) and stands for
// table[positions], or for the positions themselves if the table is None. Looking them up one at a
// time hides the cache misses behind the caller's loop.
//
// It uses the C API directly, because a call through pybind11 costs several times as much as the
// int that it returns.
#include "../kernels/simd.h"
#include "arrays.h"
#include "module.h"

namespace tfs::python {
namespace {

struct BlockIterator {
  PyObject base;
  const int64_t* next;
  const int64_t* end;
  Span<const int64_t> table;
  int64_t* count;
  PyObject* block;
  PyObject* blocks;
  PyObject* counter;
};

BlockIterator* cast(PyObject* self) { return reinterpret_cast<BlockIterator*>(self); }

// Runs `work`, and turns a C++ exception into a Python one.
template <class Work>
PyObject* guarded(Work work) {
  try {
    return work();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
  return nullptr;
}

template <class T>
Span<T> elements_of(PyObject* object) {
  if (!py::isinstance<py::array>(object)) throw py::type_error("expected an int64 array");
  return span_of<T>(py::reinterpret_borrow<py::array>(object));
}

PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject*) {
  PyObject *blocks, *counter;
  if (!PyArg_ParseTuple(arguments, "OO", &blocks, &counter)) return nullptr;
  return guarded([&]() -> PyObject* {
    const auto count = elements_of<int64_t>(counter);
    require(count.size == 1 && PyIter_Check(blocks), "expected an iterator and one counter");
    PyObject* self = type->tp_alloc(type, 0);
    if (self == nullptr) return nullptr;
    cast(self)->count = count.data;
    cast(self)->blocks = Py_NewRef(blocks);
    cast(self)->counter = Py_NewRef(counter);
    return self;
  });
}

PyObject* yield_one(BlockIterator* self) {
  constexpr ptrdiff_t kLookAhead = 24;
  int64_t value = *self->next++;
  if (self->table.data != nullptr) {
    if (self->end - self->next > kLookAhead) {
      prefetch(self->table.data, static_cast<uint64_t>(self->next[kLookAhead]));
    }
    if (static_cast<uint64_t>(value) >= self->table.size) {
      return PyErr_Format(PyExc_IndexError, "a position lies outside the table");
    }
    value = self->table[static_cast<size_t>(value)];
  }
  ++reinterpret_cast<uint64_t&>(*self->count);
  return PyLong_FromLongLong(value);
}

PYBIND11_NOINLINE PyObject* refill_and_yield(BlockIterator* self) {
  return guarded([&]() -> PyObject* {
    while (self->next == self->end) {
      if (self->blocks == nullptr) return nullptr;
      auto block = py::reinterpret_steal<py::object>(PyIter_Next(self->blocks));
      if (!block) return nullptr;
      require(PyTuple_Check(block.ptr()) && PyTuple_GET_SIZE(block.ptr()) == 2, "expected a pair");
      const auto elements = elements_of<const int64_t>(PyTuple_GET_ITEM(block.ptr(), 0));
      PyObject* table = PyTuple_GET_ITEM(block.ptr(), 1);
      self->table = table == Py_None ? Span<const int64_t>{} : elements_of<const int64_t>(table);
      self->next = elements.begin();
      self->end = elements.end();
      Py_XSETREF(self->block, block.release().ptr());
    }
    return yield_one(self);
  });
}

PyObject* next(PyObject* object) {
  BlockIterator* self = cast(object);
  return self->next != self->end ? yield_one(self) : refill_and_yield(self);
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(cast(self)->blocks);
  return 0;
}

int clear(PyObject* self) {
  Py_CLEAR(cast(self)->blocks);
  return 0;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  clear(self);
  Py_XDECREF(cast(self)->block);
  Py_XDECREF(cast(self)->counter);
  type->tp_free(self);
  Py_DECREF(type);
}

}  // namespace

void bind_block_iterator(py::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                                {Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
                                {Py_tp_iternext, reinterpret_cast<void*>(next)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                {Py_tp_clear, reinterpret_cast<void*>(clear)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                                {0, nullptr}};
  static PyType_Spec spec = {"torchfedshard._native.BlockIterator", sizeof(BlockIterator), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
  const auto type = py::reinterpret_steal<py::object>(PyType_FromSpec(&spec));
  if (!type) throw py::error_already_set();
  module.attr("BlockIterator") = type;
}

}  // namespace tfs::python
