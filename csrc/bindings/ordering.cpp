// The orders in which a sampler reads, and plain random draws.
#include "../kernels/balanced_draw.h"
#include "../kernels/mindspore_order.h"
#include "../kernels/permutation.h"
#include "arrays.h"
#include "module.h"

namespace tfs::python {
namespace {

// Binds `apply`, which works in place on a block and returns it.
template <class Order>
void bind_apply(py::class_<Order>& type) {
  type.def(
      "apply",
      [](const Order& order, const py::array& block) {
        const auto values = span_of<int64_t>(block);
        without_gil([&] { order.apply(values); });
        return block;
      },
      array_arg("block"));
}

py::array positions(int64_t first, int64_t step, int64_t size, size_t count) {
  Output<int64_t> out(count);
  fill_positions(first, step, size, out.span);
  return out.array;
}

py::array whole_mindspore_order(size_t size, uint32_t seed) {
  Output<int64_t> out(size);
  without_gil([&] { mindspore_order(seed, out.span); });
  return out.array;
}

template <double (Random::*Draw)()>
py::array draws(size_t count, uint64_t key) {
  Output<double> out(count);
  without_gil([&] {
    for (size_t i = 0; i < count; ++i) out.span[i] = (Random(subkey(key, i)).*Draw)();
  });
  return out.array;
}

}  // namespace

void bind_ordering(py::module_& module) {
  py::class_<Permutation> permutation(module, "Permutation");
  permutation.def(py::init<int64_t, uint64_t>(), py::arg("size"), py::arg("key"));
  bind_apply(permutation);

  py::class_<BalancedDraw> draw(module, "BalancedDraw");
  draw.def(py::init([](const py::array& members, const py::array& slots, uint64_t key) {
             return BalancedDraw(OwnedGroups(members).groups(), OwnedGroups(slots).groups(), key);
           }),
           array_arg("member_offsets"), array_arg("slot_offsets"), py::arg("key"));
  bind_apply(draw);

  module.def("positions", positions, py::arg("first"), py::arg("step"), py::arg("size"),
             py::arg("count"));
  module.def("mindspore_order", whole_mindspore_order, py::arg("size"), py::arg("seed"));
  module.def("uniforms", draws<&Random::uniform>, py::arg("count"), py::arg("key"));
  module.def("normals", draws<&Random::normal>, py::arg("count"), py::arg("key"));
}

}  // namespace tfs::python
