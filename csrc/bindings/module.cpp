#include "module.h"

#include "../kernels/simd.h"
#include "../kernels/span.h"

PYBIND11_MODULE(_native, module) {
  using namespace tfs;
  module.doc() = "The native kernels of torchfedshard. Private.";
  python::bind_block_iterator(module);
  python::bind_files(module);
  python::bind_grouping(module);
  python::bind_image_steps(module);
  python::bind_image_chain(module);
  python::bind_item_watch(module);
  python::bind_memory_map(module);
  python::bind_ordering(module);
  python::bind_partitioning(module);
  python::bind_records(module);
  python::bind_reshuffling(module);
  python::bind_rows(module);
  python::bind_shared_table(module);

  module.def("best_simd_level", [] { return static_cast<int>(best_simd_level()); });
  module.def(
      "set_simd_level",
      [](int level) {
        require(level >= 0 && level <= static_cast<int>(best_simd_level()),
                "this processor lacks that SIMD level");
        active_simd_level = static_cast<SimdLevel>(level);
      },
      pybind11::arg("level"));
}
