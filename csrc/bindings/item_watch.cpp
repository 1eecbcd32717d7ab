// Notices changes to lists and dicts, quickly enough to be asked for every small image.
#include "arrays.h"
#include "module.h"

namespace tfs::python {
namespace {

class ItemWatch {
 public:
  explicit ItemWatch(const py::list& containers) : containers_(containers) {
    for_items([&](PyObject* item) { items_.push_back(py::reinterpret_borrow<py::object>(item)); });
  }

  // Whether any container holds other objects than it did, even equal ones.
  bool has_changed() const {
    size_t at = 0;
    bool differs = false;
    for_items(
        [&](PyObject* item) { differs |= at >= items_.size() || items_[at++].ptr() != item; });
    return differs || at != items_.size();
  }

 private:
  // Visits each container, and then its items, or its keys and values.
  template <class Visit>
  void for_items(Visit visit) const {
    for (const py::handle container : containers_) {
      visit(container.ptr());
      if (PyList_Check(container.ptr())) {
        for (const py::handle item : py::reinterpret_borrow<py::list>(container)) visit(item.ptr());
      }
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(container.ptr(), &at, &key, &value);) {
        visit(key);
        visit(value);
      }
    }
  }

  py::tuple containers_;
  std::vector<py::object> items_;
};

}  // namespace

void bind_item_watch(py::module_& module) {
  py::class_<ItemWatch>(module, "ItemWatch")
      .def(py::init<const py::list&>())
      .def("has_changed", &ItemWatch::has_changed);
}

}  // namespace tfs::python
