#include "arrays.h"
#include "module.h"

namespace tfs::python {

void bind_records(py::module_&) {}

}  // namespace tfs::python
