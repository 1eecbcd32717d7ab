// Checksums for the samples that travel between ranks.
#include "../kernels/crc_fold.h"
#include "arrays.h"
#include "module.h"

namespace tfs::python {
namespace {

py::array fold_message(const py::array& message, uint32_t state) {
  const auto bytes = span_of<const uint8_t>(message);
  Output<uint8_t> folded(kFoldedSize);
  without_gil([&] { fold_crc32(bytes, state, folded.span); });
  return folded.array;
}

}  // namespace

void bind_transport(py::module_& module) {
  module.def("fold_crc32", &fold_message, array_arg("message"), py::arg("state"));
}

}  // namespace tfs::python
