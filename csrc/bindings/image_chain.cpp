// Running chains of image steps, on one image or on batches.
#include <string_view>

#include "../images/chain.h"
#include "../kernels/rows.h"
#include "module.h"
#include "pooled.h"
#include "torch_draws.h"

namespace tfs::python {
namespace {

using images::Operation;
using images::Sides;
using images::Source;

// A chain, with the array that its table points into.
struct BoundChain : images::Chain {
  std::optional<py::array> entries;
};

BoundChain chain_of(const images::Step& step, const std::vector<images::Pixel>& fills,
                    const std::optional<py::array>& entries,
                    const std::vector<std::array<float, 2>>& normalisations, bool takes_floats) {
  BoundChain chain{{step, fills, {}, takes_floats}, entries};
  require(images::kFirstFill + fills.size() <= images::kMaxEntries, "there are too many fills");
  require(!takes_floats || (entries && holds<float>(*entries)), "floats must stay floats");
  if (!entries) return chain;
  const auto item_size = static_cast<size_t>(entries->itemsize());
  require(entries->ndim() == 2 && entries->shape(0) > 0 && entries->shape(0) <= images::kMaxSide &&
              static_cast<size_t>(entries->shape(0)) == normalisations.size() &&
              static_cast<size_t>(entries->shape(1)) == images::kFirstFill + fills.size() &&
              (entries->flags() & py::array::c_style) != 0 &&
              std::string_view("biuf").find(entries->dtype().kind()) != std::string_view::npos &&
              item_size <= 8 && reinterpret_cast<uintptr_t>(entries->data()) % item_size == 0,
          "the table must have a contiguous row of numbers for each channel");
  images::Table& table = chain.table;
  table.items = entries->data();
  table.item_size = item_size;
  table.channels = static_cast<int32_t>(entries->shape(0));
  table.num_entries = static_cast<size_t>(entries->shape(1));
  for (const auto [mean, deviation] : normalisations)
    table.normalisations.push_back({mean, deviation});
  table.keeps_bytes = images::keeps_bytes(table);
  if (holds<float>(*entries)) images::find_formulas(table);
  return chain;
}

// Returns the first image of an array whose last three axes are channel, row and column.
Source first_image(const BoundChain& chain, const py::array& array, py::ssize_t ndim) {
  require(array.ndim() == ndim, "the images have the wrong number of axes");
  require(chain.takes_floats ? holds<float>(array) : holds<uint8_t>(array),
          "the images have the wrong dtype");
  const py::ssize_t *shape = array.shape() + ndim - 3, *strides = array.strides() + ndim - 3;
  images::refuse_unless(array.size() > 0 && shape[0] <= images::kMaxSide);
  const auto *data = static_cast<const uint8_t*>(array.data()), *end = data + array.itemsize();
  for (py::ssize_t axis = 0; axis < ndim; ++axis) {
    end += (array.shape(axis) - 1) * std::max<py::ssize_t>(array.strides(axis), 0);
  }
  const Sides sides =
      images::checked_sides(static_cast<double>(shape[1]), static_cast<double>(shape[2]));
  return {data, end, static_cast<int32_t>(shape[0]), sides, strides[0], strides[1], strides[2]};
}

// Returns an array for `count` results, or for one without that axis. Results of a chain without a
// table are rows of 32-bit pixels.
py::array new_results(const BoundChain& chain, std::optional<size_t> count, Sides sides) {
  const py::dtype dtype = chain.entries ? chain.entries->dtype() : py::dtype::of<images::Pixel>();
  std::vector<py::ssize_t> shape{static_cast<py::ssize_t>(count.value_or(1)),
                                 std::max(chain.table.channels, 1), sides[0], sides[1]};
  auto size = static_cast<size_t>(dtype.itemsize());
  for (const py::ssize_t length : shape) {
    if (size > static_cast<size_t>(PY_SSIZE_T_MAX / length)) throw std::bad_alloc();
    size *= static_cast<size_t>(length);
  }
  if (!count) shape.erase(shape.begin());
  return pooled_array(dtype, shape, size);
}

py::array run_on_source(const BoundChain& chain, Source source, images::Draws& draws) {
  std::vector<Operation> operations;
  operations.reserve(8);
  const Sides sides = images::draw(chain, source.sides, draws, operations);
  images::narrow({operations.data(), operations.size()}, sides);
  py::array result = new_results(chain, {}, sides);
  void* const out = result.mutable_data();
  const auto render = [&] {
    images::renderer_of_thread().render(chain, source, {operations.data(), operations.size()},
                                        source.data, out);
  };
  constexpr size_t kSmallArea =
      1 << 13;  // Such an image is done before another thread could start.
  images::area_of(source.sides) + images::area_of(sides) <= kSmallArea ? render()
                                                                       : without_gil(render);
  return result;
}

py::array run_on_array(const BoundChain& chain, const py::array& image, images::Draws& draws) {
  return run_on_source(chain, first_image(chain, image, 3), draws);
}

// The start of `struct ArrowArray` in Arrow's C data interface.
struct ArrowData {
  int64_t length, null_count, offset, num_buffers, num_children;
  const void** buffers;
  ArrowData** children;
};

// `exported` is what Pillow's __arrow_c_array__ gives for an RGB image: a list of 4 bytes for each
// pixel, in the image's own memory.
py::array run_on_arrow(const BoundChain& chain, const py::capsule& exported,
                       std::array<double, 2> size, images::Draws& draws) {
  const auto* pixels = static_cast<ArrowData*>(PyCapsule_GetPointer(exported.ptr(), "arrow_array"));
  if (pixels == nullptr) throw py::error_already_set();
  const Sides sides = images::checked_sides(size[1], size[0]);
  images::refuse_unless(!chain.takes_floats && pixels->num_children == 1 && pixels->offset == 0);
  const ArrowData& bytes = *pixels->children[0];
  images::refuse_unless(bytes.num_buffers == 2 && bytes.offset == 0 &&
                        bytes.buffers[1] != nullptr &&
                        static_cast<size_t>(bytes.length) == 4 * images::area_of(sides));
  auto* data = static_cast<images::Pixel*>(const_cast<void*>(bytes.buffers[1]));
  return run_on_source(chain, images::source_of({data, sides[1], sides}), draws);
}

using Stack = std::pair<const BoundChain*, py::array>;

// Sample i is image rows[i] of stacks[owners[i]], or of the first if `owners` is empty. The samples
// from offsets[b] to offsets[b + 1] take their draws from draws[b].
py::array run_on_batches(const std::vector<Stack>& stacks, const py::array& owners,
                         const py::array& rows, const std::vector<int64_t>& offsets,
                         const std::vector<images::Draws*>& draws, size_t threads) {
  std::vector<Source> firsts;
  for (const auto& [chain, stack] : stacks) {
    require(chain != nullptr && chain->entries, "a batch needs chains that end in tensors");
    const BoundChain& model = *stacks[0].first;
    images::refuse_unless(chain->table.channels == model.table.channels &&
                          chain->entries->dtype().equal(model.entries->dtype()));
    firsts.push_back(first_image(*chain, stack, 4));
  }
  const auto chosen = span_of<const int64_t>(rows), which = span_of<const int64_t>(owners);
  require(chosen.size > 0, "there are no rows");
  require(which.size == 0 || which.size == chosen.size, "each row must have an owner");
  const Groups batches({offsets.data(), offsets.size()}, chosen.size);
  require(draws.size() == batches.count(), "each batch must have its draws");

  std::vector<images::Sample> samples(chosen.size);
  std::vector<Operation> operations;
  operations.reserve(4 * chosen.size);
  Sides common{};
  for (size_t batch = 0; batch < batches.count(); ++batch) {
    require(draws[batch] != nullptr, "each batch must have its draws");
    for (size_t i = batches.start(batch); i < batches.start(batch + 1); ++i) {
      const size_t owner = place_of(which.size ? which[i] : 0, stacks.size());
      const auto& [chain, stack] = stacks[owner];
      Source source = firsts[owner];
      source.data += static_cast<ptrdiff_t>(place_of(chosen[i], stack.shape(0))) * stack.strides(0);
      const size_t first = operations.size();
      const Sides sides = images::draw(*chain, source.sides, *draws[batch], operations);
      images::narrow({operations.data() + first, operations.size() - first}, sides);
      if (i == 0) common = sides;
      images::refuse_unless(sides == common);
      samples[i] = {chain, source, first, operations.size()};
    }
  }

  py::array results = new_results(*stacks[0].first, chosen.size, common);
  auto* const out = static_cast<uint8_t*>(results.mutable_data());
  const size_t result_bytes = static_cast<size_t>(results.nbytes()) / chosen.size;
  without_gil([&] {
    images::render_all({samples.data(), samples.size()}, {operations.data(), operations.size()},
                       result_bytes, out, threads);
  });
  return results;
}

// `take_over(seed, num_words)` returns the `TorchDraws` that go on from there.
std::unique_ptr<images::SeededDraws> seeded_draws(uint64_t seed, bool rounds_once,
                                                  const py::function& take_over) {
  return std::make_unique<images::SeededDraws>(
      seed, rounds_once,
      [seed, take_over, kept = py::object()](size_t num_words) mutable -> images::Draws& {
        kept = take_over(seed, num_words);
        return kept.cast<TorchDraws&>();
      });
}

}  // namespace

void bind_image_chain(py::module_& module) {
  py::register_exception<images::NotNative>(module, "NotNativeError");
  py::class_<images::Draws>(module, "Draws");
  py::class_<TorchDraws, images::Draws>(module, "TorchDraws").def(py::init<const py::object&>());
  py::class_<images::SeededDraws, images::Draws>(module, "SeededDraws")
      .def(py::init(&seeded_draws));
  py::class_<BoundChain>(module, "Chain")
      .def(py::init(&chain_of))
      .def("run", run_on_array)
      .def("run_on_arrow", run_on_arrow)
      .def_static("run_on_batches", run_on_batches);
}

}  // namespace tfs::python
