#include "arrays.h"
#include "module.h"

namespace tfs::python {

void bind_transport(py::module_&) {}

}  // namespace tfs::python
