// The orders in which a sampler reads, its batches under a budget, and plain random draws.
#include "../kernels/balanced_draw.h"
#include "../kernels/mindspore_order.h"
#include "../kernels/packing.h"
#include "../kernels/permutation.h"
#include "../kernels/weighted_draw.h"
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
        without_gil([&] {
          interruptible_blocks(0, values.size, [&](size_t first, size_t last) {
            order.apply(values.slice(first, last));
          });
        });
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
    interruptible_for(0, count, [&](size_t i) { out.span[i] = (Random(subkey(key, i)).*Draw)(); });
  });
  return out.array;
}

size_t fewest_padded(const py::array& lengths, const py::array& offsets, int64_t budget) {
  return count_padded({span_of<const int64_t>(lengths), OwnedGroups(offsets).groups(), budget});
}

// Returns each sample's batch, and each batch's cost.
template <auto Packer, class... Count>
py::tuple pack(const py::array& lengths, const py::array& offsets, int64_t budget, Count... count) {
  const OwnedGroups samples(offsets);
  const LengthRuns runs(span_of<const int64_t>(lengths), samples.groups(), budget);
  Output<int64_t> batch_of(samples.total());
  const Costs costs = without_gil([&] { return Packer(runs, count..., batch_of.span); });
  Output<int64_t> out(costs.size());
  std::copy(costs.begin(), costs.end(), out.span.begin());
  return py::make_tuple(batch_of.array, out.array);
}

}  // namespace

void bind_ordering(py::module_& module) {
  py::class_<Permutation> permutation(module, "Permutation");
  permutation.def(py::init<int64_t, uint64_t>(), py::arg("size"), py::arg("key"));
  bind_apply(permutation);

  py::class_<BalancedDraw> draw(module, "BalancedDraw");
  draw.def(py::init([](const py::array& members, const py::array& slots,
                       const py::array& first_turns, uint64_t key) {
             return BalancedDraw(OwnedGroups(members).groups(), OwnedGroups(slots).groups(),
                                 span_of<const int64_t>(first_turns), key);
           }),
           array_arg("member_offsets"), array_arg("slot_offsets"), array_arg("first_turns"),
           py::arg("key"));
  bind_apply(draw);

  py::class_<WeightedDraw> weighted(module, "WeightedDraw");
  weighted.def(py::init([](const py::array& weights, int64_t num_slots, uint64_t key) {
                 const auto values = span_of<const double>(weights);
                 return without_gil([&] { return WeightedDraw(values, num_slots, key); });
               }),
               array_arg("weights"), py::arg("num_slots"), py::arg("key"), py::keep_alive<1, 2>());
  bind_apply(weighted);

  module.def("count_padded", fewest_padded, array_arg("lengths"), array_arg("offsets"),
             py::arg("budget"));
  module.def("pack_padded", pack<pack_padded, size_t>, array_arg("lengths"), array_arg("offsets"),
             py::arg("budget"), py::arg("count"));
  module.def("pack_evenly", pack<pack_evenly, size_t>, array_arg("lengths"), array_arg("offsets"),
             py::arg("budget"), py::arg("count"));
  module.def("pack_tightly", pack<pack_tightly>, array_arg("lengths"), array_arg("offsets"),
             py::arg("budget"));

  module.def("positions", positions, py::arg("first"), py::arg("step"), py::arg("size"),
             py::arg("count"));
  module.def("mindspore_order", whole_mindspore_order, py::arg("size"), py::arg("seed"));
  module.def("uniforms", draws<&Random::uniform>, py::arg("count"), py::arg("key"));
  module.def("normals", draws<&Random::normal>, py::arg("count"), py::arg("key"));
}

}  // namespace tfs::python
