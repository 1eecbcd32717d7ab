// Augmenting batches of images.
#include "../kernels/augment.h"

#include <pybind11/stl.h>

#include <string_view>

#include "../kernels/rows.h"
#include "arrays.h"
#include "module.h"
#include "pooled.h"

namespace tfs::python {
namespace {

constexpr size_t kArraysOfSource = 4;

py::array array_at(const py::tuple& arrays, size_t at) {
  if (!py::isinstance<py::array>(arrays[at])) throw py::type_error("a source must be arrays");
  return py::reinterpret_borrow<py::array>(arrays[at]);
}

Pipeline pipeline_at(const py::tuple& sources, size_t first) {
  const py::array stored = array_at(sources, first), table = array_at(sources, first + 3);
  require(holds<uint8_t>(stored) && stored.ndim() == 4, "images must be bytes on four axes");
  Images images{static_cast<const uint8_t*>(stored.data()), {}, {}};
  std::copy_n(stored.shape(), 4, images.shape.begin());
  std::copy_n(stored.strides(), 4, images.strides.begin());
  require(table.ndim() == 2 && table.shape(0) == stored.shape(1) &&
              (table.flags() & py::array::c_style) != 0 &&
              std::string_view("biuf").find(table.dtype().kind()) != std::string_view::npos &&
              table.itemsize() <= 8 &&
              reinterpret_cast<uintptr_t>(table.data()) % table.itemsize() == 0,
          "the table must be a contiguous row of numbers for each channel");
  return {images,
          span_of<const double>(array_at(sources, first + 1)),
          span_of<const int64_t>(array_at(sources, first + 2)),
          table.data(),
          static_cast<size_t>(table.shape(1)),
          holds<float>(table)};
}

// `sources` has the images, steps, maps and table of one source after another. Sample i is image
// rows[i] of source owners[i], or of the first if `owners` is empty. Returns the samples in one
// array of the tables' type, and the batches in doubt.
py::tuple augment_images(const py::tuple& sources, const py::array& owners, const py::array& rows,
                         const std::vector<int64_t>& offsets, const std::vector<uint64_t>& seeds,
                         size_t threads) {
  require(!sources.empty() && sources.size() % kArraysOfSource == 0, "a source lacks arrays");
  std::vector<Pipeline> pipelines;
  const py::dtype dtype = array_at(sources, 3).dtype();
  for (size_t first = 0; first < sources.size(); first += kArraysOfSource) {
    const Pipeline& added = pipelines.emplace_back(pipeline_at(sources, first));
    require(added.sides() == pipelines[0].sides() &&
                added.images.shape[1] == pipelines[0].images.shape[1] &&
                array_at(sources, first + 3).dtype().equal(dtype),
            "the sources give different shapes or types");
  }
  const auto chosen = span_of<const int64_t>(rows), which = span_of<const int64_t>(owners);
  require(which.size == 0 || which.size == chosen.size, "each row must have a source");
  const Groups batches({offsets.data(), offsets.size()}, chosen.size);
  std::vector<Sample> samples(chosen.size);
  for (size_t i = 0; i < chosen.size; ++i) {
    const Pipeline& pipeline = pipelines[which.size ? place_of(which[i], pipelines.size()) : 0];
    const auto place = static_cast<ptrdiff_t>(place_of(chosen[i], pipeline.images.shape[0]));
    samples[i] = {&pipeline, pipeline.images.data + place * pipeline.images.strides[0]};
  }

  const Sides sides = pipelines[0].sides();
  const size_t shape[] = {chosen.size, pipelines[0].images.shape[1], sides[0], sides[1]};
  const auto item_size = static_cast<size_t>(dtype.itemsize());
  size_t size = item_size;
  for (const size_t length : shape) {
    if (length > 0 && size > PY_SSIZE_T_MAX / length) throw std::bad_alloc();
    size *= length;
  }
  py::array out = pooled_array(dtype, {std::begin(shape), std::end(shape)}, size);
  void* const items = out.mutable_data();
  const auto in_doubt = without_gil([&] {
    return augment({samples.data(), samples.size()}, batches, {seeds.data(), seeds.size()},
                   item_size, items, threads);
  });
  return py::make_tuple(out, in_doubt);
}

}  // namespace

void bind_augment(py::module_& module) {
  module.def("augment", augment_images, py::arg("sources"), array_arg("owners"), array_arg("rows"),
             py::arg("offsets"), py::arg("seeds"), py::arg("threads"));
}

}  // namespace tfs::python
