// Grouping, encoding and counting labels, and moving indices by them.
#include <pybind11/stl.h>

#include "../kernels/counting_sort.h"
#include "../kernels/dictionary.h"
#include "../kernels/gather.h"
#include "../kernels/routing.h"
#include "../kernels/tally.h"
#include "arrays.h"
#include "module.h"

namespace tfs::python {
namespace {

// Calls finish(sorter, keys), or returns None if the labels are too sparse for a sorter.
template <class Finish>
py::object with_counting_sort(const py::array& labels, size_t threads, Finish finish) {
  return visit_integers(labels, [&](auto values) -> py::object {
    using T = ElementOf<decltype(values)>;
    auto sorter = without_gil([&] { return CountingSort<T>::of(values, threads); });
    if (!sorter) return py::none();
    Output<T> keys(sorter->num_keys());
    sorter->write_keys(keys.span);
    return finish(*sorter, keys.array);
  });
}

py::object group_dense(const py::array& labels, size_t threads) {
  const auto size = static_cast<size_t>(labels.size());
  return with_counting_sort(labels, threads,
                            [&](auto& sorter, const py::array& keys) -> py::object {
                              Output<int64_t> offsets(sorter.num_keys() + 1), order(size);
                              without_gil([&] { sorter.group(offsets.span, order.span); });
                              return py::make_tuple(keys, offsets.array, order.array);
                            });
}

py::object encode_dense(const py::array& labels, size_t threads) {
  const auto size = static_cast<size_t>(labels.size());
  return with_counting_sort(
      labels, threads, [&](auto& sorter, const py::array& keys) -> py::object {
        const auto encode_as = [&](auto code) -> py::object {
          Output<decltype(code)> codes(size);
          without_gil([&] { sorter.encode(codes.span); });
          return py::make_tuple(keys, codes.array);
        };
        if (sorter.num_keys() <= UINT8_MAX) return encode_as(uint8_t{});
        if (sorter.num_keys() <= UINT16_MAX) return encode_as(uint16_t{});
        require(sorter.num_keys() <= UINT32_MAX, "there are more than 2^32 - 1 distinct labels");
        return encode_as(uint32_t{});
      });
}

py::tuple number_byte_rows(const py::array& rows, size_t threads) {
  const auto bytes = span_of<const uint8_t>(rows);
  require(rows.ndim() == 2 && rows.shape(1) > 0, "rows must be a matrix of bytes");
  const auto width = static_cast<size_t>(rows.shape(1));
  Output<int64_t> entries(bytes.size / width);
  const auto found =
      without_gil([&] { return number_rows(bytes.data, width, entries.span, threads); });
  Output<int64_t> first_rows(found.size());
  std::copy(found.begin(), found.end(), first_rows.span.data);
  return py::make_tuple(first_rows.array, entries.array);
}

py::object gather_values(const py::array& values, const py::array& indices, size_t threads) {
  const auto at = span_of<const int64_t>(indices);
  return visit_array<int64_t, uint8_t, uint16_t, uint32_t>(values, [&](auto from) -> py::object {
    Output<ElementOf<decltype(from)>> out(at.size);
    without_gil([&] { gather(from, at, out.span, threads); });
    return out.array;
  });
}

py::object tally_cells(const py::array& codes, const py::array& offsets, size_t num_codes,
                       size_t threads) {
  const OwnedGroups clients(offsets);
  return visit_codes(codes, [&](auto values) -> py::object {
    const auto cells =
        without_gil([&] { return tally(values, clients.over(values.size), num_codes, threads); });
    Output<int64_t> client(cells.size()), code(cells.size()), count(cells.size());
    for (size_t i = 0; i < cells.size(); ++i) {
      client.span[i] = cells[i].client;
      code.span[i] = cells[i].code;
      count.span[i] = cells[i].count;
    }
    return py::make_tuple(client.array, code.array, count.array);
  });
}

py::object route_members(const py::array& members, const py::array& codes, const py::array& offsets,
                         size_t num_codes, const py::array& runs, const py::array& run_offsets,
                         const py::array& kept_targets, bool keep_all, std::optional<uint64_t> key,
                         size_t size, size_t threads) {
  const auto flat_members = span_of<const int64_t>(members);
  const auto targets = span_of<const int64_t>(kept_targets);
  const auto words = span_of<const int64_t>(runs);
  std::vector<Run> rows(words.size / 3);
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i] = {words[3 * i], words[3 * i + 1], words[3 * i + 2]};
  }
  const OwnedGroups clients(offsets), runs_by_client(run_offsets);
  return visit_codes(codes, [&](auto values) -> py::object {
    const Routing<ElementOf<decltype(values)>> job{flat_members,
                                                   values,
                                                   clients.over(flat_members.size),
                                                   num_codes,
                                                   {rows.data(), rows.size()},
                                                   runs_by_client.over(rows.size()),
                                                   targets,
                                                   keep_all,
                                                   key};
    Output<int64_t> out(size);
    without_gil([&] { route(job, out.span, threads); });
    return out.array;
  });
}

}  // namespace

void bind_grouping(py::module_& module) {
  const py::arg threads("threads");
  module.def("group_dense", group_dense, array_arg("labels"), threads);
  module.def("encode_dense", encode_dense, array_arg("labels"), threads);
  module.def("number_rows", number_byte_rows, array_arg("rows"), threads);
  module.def("gather", gather_values, array_arg("values"), array_arg("indices"), threads);
  module.def("tally", tally_cells, array_arg("codes"), array_arg("offsets"), py::arg("num_codes"),
             threads);
  module.def("route", route_members, array_arg("members"), array_arg("codes"), array_arg("offsets"),
             py::arg("num_codes"), array_arg("runs"), array_arg("run_offsets"),
             array_arg("kept_targets"), py::arg("keep_all"), py::arg("key"), py::arg("size"),
             threads);
}

}  // namespace tfs::python
