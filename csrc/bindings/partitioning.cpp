// The random choices behind the partition schemes.
#include "../kernels/dealing.h"
#include "../kernels/shares.h"
#include "arrays.h"
#include "module.h"

namespace tfs::python {
namespace {

// Copied, so that no other thread can change them after they were checked.
std::vector<double> copy_of(const py::array& alphas) {
  const auto span = span_of<const double>(alphas);
  return {span.begin(), span.end()};
}

py::array draw_weights(size_t count, double alpha, uint64_t key) {
  Output<double> weights(count);
  without_gil([&] { dirichlet_weights(alpha, key, weights.span); });
  return weights.array;
}

py::array apportion_total(int64_t total, const py::array& weights, uint64_t key) {
  const auto shares = span_of<const double>(weights);
  Output<int64_t> counts(shares.size);
  without_gil([&] { apportion(total, shares, key, counts.span); });
  return counts.array;
}

py::array draw_owners(const py::array& offsets, size_t num_clients, const py::array& alphas,
                      bool self_balancing, uint64_t key, size_t threads) {
  const OwnedGroups classes(offsets);
  const auto own = copy_of(alphas);
  Output<int64_t> owners(classes.total());
  without_gil([&] {
    dirichlet_owners(classes.groups(), num_clients, {own.data(), own.size()}, self_balancing, key,
                     owners.span, threads);
  });
  return owners.array;
}

py::array shuffle_in_place(const py::array& items, const py::array& offsets, uint64_t key,
                           size_t threads) {
  const auto flat = span_of<int64_t>(items);
  const OwnedGroups groups(offsets);
  without_gil([&] { shuffle_groups(flat, groups.over(flat.size), key, threads); });
  return items;
}

py::array draw_mixed_owners(const py::array& class_offsets, const py::array& client_offsets,
                            const py::array& turns, const py::array& alphas, uint64_t key) {
  const auto order = span_of<const int64_t>(turns);
  const OwnedGroups classes(class_offsets), clients(client_offsets);
  const auto own = copy_of(alphas);
  Output<int64_t> owners(classes.total());
  without_gil([&] {
    draw_from_mixes(classes.groups(), clients.over(order.size), order, {own.data(), own.size()},
                    key, owners.span);
  });
  return owners.array;
}

py::array swap_in_place(const py::array& class_sets, size_t set_size, size_t num_classes,
                        uint64_t key) {
  const auto flat = span_of<int64_t>(class_sets);
  without_gil([&] { swap_classes(flat, set_size, num_classes, key); });
  return class_sets;
}

py::array pack_into_bins(const py::array& sizes, size_t num_bins) {
  const auto items = span_of<const int64_t>(sizes);
  Output<int64_t> bins(items.size);
  without_gil([&] { pack_by_size(items, num_bins, bins.span); });
  return bins.array;
}

}  // namespace

void bind_partitioning(py::module_& module) {
  const py::arg key("key"), threads("threads");
  module.def("dirichlet_weights", draw_weights, py::arg("count"), py::arg("alpha"), key);
  module.def("apportion", apportion_total, py::arg("total"), array_arg("weights"), key);
  module.def("dirichlet_owners", draw_owners, array_arg("offsets"), py::arg("num_clients"),
             array_arg("alphas"), py::arg("self_balancing"), key, threads);
  module.def("shuffle_groups", shuffle_in_place, array_arg("items"), array_arg("offsets"), key,
             threads);
  module.def("draw_from_mixes", draw_mixed_owners, array_arg("class_offsets"),
             array_arg("client_offsets"), array_arg("turns"), array_arg("alphas"), key);
  module.def("swap_classes", swap_in_place, array_arg("class_sets"), py::arg("set_size"),
             py::arg("num_classes"), key);
  module.def("pack_by_size", pack_into_bins, array_arg("sizes"), py::arg("num_bins"));
}

}  // namespace tfs::python
