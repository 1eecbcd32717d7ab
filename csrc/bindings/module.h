// The parts of the extension module. Each checks its arguments and calls kernels.
#pragma once

#include <pybind11/pybind11.h>

namespace tfs::python {

void bind_block_iterator(pybind11::module_& module);
void bind_files(pybind11::module_& module);
void bind_grouping(pybind11::module_& module);
void bind_image_chain(pybind11::module_& module);
void bind_image_steps(pybind11::module_& module);
void bind_item_watch(pybind11::module_& module);
void bind_memory_map(pybind11::module_& module);
void bind_ordering(pybind11::module_& module);
void bind_partitioning(pybind11::module_& module);
void bind_records(pybind11::module_& module);
void bind_reshuffling(pybind11::module_& module);
void bind_rows(pybind11::module_& module);
void bind_shared_table(pybind11::module_& module);

}  // namespace tfs::python
