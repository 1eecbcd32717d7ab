// Running chains of image steps, on one image or on batches.
#include <string_view>

#include "../images/chain.h"
#include "../images/jpeg.h"
#include "../kernels/rows.h"
#include "module.h"
#include "pooled.h"
#include "torch_draws.h"

namespace tfs::python {
namespace {

using images::Operation;
using images::Sample;
using images::Sides;
using images::Source;

// A chain, with the array that its table points into.
struct BoundChain : images::Chain {
  std::optional<py::array> entries;
  bool converts;  // Whether the result differs from the image even if nothing is drawn for it.
};

BoundChain chain_of(const images::Step& step, const std::vector<images::Pixel>& fills,
                    const std::optional<py::array>& entries,
                    const std::vector<std::array<float, 2>>& normalisations, bool takes_floats,
                    bool converts) {
  BoundChain chain{{step, fills, {}, takes_floats}, entries, converts};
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
  return pooled_array(dtype, shape, size, /*may_be_large=*/count.has_value());
}

// A JPEG file that `plain_jpeg_sides` has accepted.
struct Jpeg {
  py::bytes file;
  Sides sides;
};

Span<const uint8_t> bytes_of(const py::bytes& bytes) {
  const std::string_view view = bytes;
  return {reinterpret_cast<const uint8_t*>(view.data()), view.size()};
}

std::optional<Jpeg> scan_jpeg(const py::bytes& file) {
  const auto sides = images::plain_jpeg_sides(bytes_of(file));
  return sides ? std::optional(Jpeg{file, *sides}) : std::nullopt;
}

// Returns a sample that has no pixels yet.
Sample sample_of_size(const BoundChain& chain, double height, double width) {
  require(!chain.takes_floats, "the chain takes floats");
  Sample sample{&chain};
  sample.source.sides = images::checked_sides(height, width);
  return sample;
}

Sample sample_of(const BoundChain& chain, const Jpeg& jpeg) {
  Sample sample = sample_of_size(chain, jpeg.sides[0], jpeg.sides[1]);
  sample.jpeg = bytes_of(jpeg.file);
  return sample;
}

// Returns None if the steps leave the image as it is.
//
// If there is a `read`, the sample has only a size. `read(left, top, right, bottom)` then returns
// the planes of the part that the drawn steps need.
py::object run_on_sample(Sample sample, images::Draws& draws, const py::handle& read = {}) {
  const auto& chain = static_cast<const BoundChain&>(*sample.chain);
  std::vector<Operation> operations;
  operations.reserve(8);
  images::draw(sample, draws, operations);
  if (operations.empty() && !chain.converts) return py::none();
  py::array result = new_results(chain, {}, sample.result);
  void* const out = result.mutable_data();

  std::optional<py::array> planes;
  const auto [first, sides] = sample.part;
  if (read) planes = read(first[1], first[0], first[1] + sides[1], first[0] + sides[0]);
  const Source pixels = planes ? first_image(chain, *planes, 3) : Source{};
  const auto render = [&] {
    images::Renderer& renderer = images::renderer_of_thread();
    if (planes) sample.source = renderer.with_only(pixels, sample.part, sample.source.sides);
    renderer.render(sample, {operations.data(), operations.size()}, sample.source.data, out);
  };
  // A small image is done before another thread could start.
  constexpr size_t kSmallArea = 1 << 13;
  const size_t area = images::area_of(sample.source.sides) + images::area_of(sample.result);
  area <= kSmallArea ? render() : without_gil(render);
  return std::move(result);
}

py::object run_on_array(const BoundChain& chain, const py::array& image, images::Draws& draws) {
  return run_on_sample({&chain, first_image(chain, image, 3)}, draws);
}

py::object run_on_jpeg(const BoundChain& chain, const Jpeg& jpeg, images::Draws& draws) {
  return run_on_sample(sample_of(chain, jpeg), draws);
}

py::object run_on_part(const BoundChain& chain, const py::function& read,
                       std::array<double, 2> size, images::Draws& draws) {
  return run_on_sample(sample_of_size(chain, size[1], size[0]), draws, read);
}

// The start of `struct ArrowArray` in Arrow's C data interface.
struct ArrowData {
  int64_t length, null_count, offset, num_buffers, num_children;
  const void** buffers;
  ArrowData** children;
};

// `exported` is what Pillow's __arrow_c_array__ gives for an RGB image: a list of 4 bytes for each
// pixel, in the image's own memory.
py::object run_on_arrow(const BoundChain& chain, const py::capsule& exported,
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
  return run_on_sample({&chain, images::source_of({data, sides[1], sides})}, draws);
}

// Images that go through one chain. They are an array with the axes image, channel, row and column,
// or one `Jpeg`, or packed: a pair of bytes and a table, whose rows have the offset, the channels,
// the height and the width of each image's planes.
class Stack {
 public:
  Stack(const BoundChain& chain, const py::object& held) {
    if (py::isinstance<Jpeg>(held)) {
      first_ = sample_of(chain, held.cast<const Jpeg&>());
    } else if (py::isinstance<py::tuple>(held)) {
      const auto [bytes, table] = held.cast<std::pair<py::array, py::array>>();
      first_ = sample_of_size(chain, 1, 1);
      packed_ = span_of<const uint8_t>(bytes);
      table_ = span_of<const int64_t>(table);
      count_ = table_.size / 4;
      kept_ = py::make_tuple(bytes, table);
    } else {
      const auto array = held.cast<py::array>();
      first_ = {&chain, first_image(chain, array, 4)};
      count_ = static_cast<size_t>(array.shape(0));
      stride_ = array.strides(0);
      kept_ = array;
    }
  }

  Sample sample(int64_t row) const {
    const size_t place = place_of(row, count_);
    Sample sample = first_;
    if (table_.size == 0) {
      sample.source.data += static_cast<ptrdiff_t>(place) * stride_;
      return sample;
    }
    const int64_t* entry = table_.data + 4 * place;
    const auto offset = static_cast<size_t>(entry[0]), channels = static_cast<size_t>(entry[1]);
    const Sides sides =
        images::checked_sides(static_cast<double>(entry[2]), static_cast<double>(entry[3]));
    const size_t area = images::area_of(sides);
    require(offset <= packed_.size && channels >= 1 && channels <= images::kMaxSide &&
                channels * area <= packed_.size - offset,
            "a packed image lies outside the bytes");
    const uint8_t* data = packed_.data + offset;
    sample.source = {data,
                     packed_.end(),
                     static_cast<int32_t>(channels),
                     sides,
                     static_cast<ptrdiff_t>(area),
                     sides[1],
                     1};
    return sample;
  }

 private:
  Sample first_;
  size_t count_ = 1;
  ptrdiff_t stride_ = 0;
  Span<const uint8_t> packed_;
  Span<const int64_t> table_;
  py::object kept_;
};

// Sample i is image rows[i] of stacks[owners[i]], or of the first if `owners` is empty. The samples
// from offsets[b] to offsets[b + 1] take their draws from draws[b].
py::array run_on_batches(const std::vector<std::pair<const BoundChain*, py::object>>& given,
                         const py::array& owners, const py::array& rows,
                         const std::vector<int64_t>& offsets,
                         const std::vector<images::Draws*>& draws, size_t threads) {
  std::vector<Stack> stacks;
  for (const auto& [chain, held] : given) {
    require(chain != nullptr && chain->entries, "a batch needs chains that end in tensors");
    const BoundChain& model = *given[0].first;
    images::refuse_unless(chain->table.channels == model.table.channels &&
                          chain->entries->dtype().equal(model.entries->dtype()));
    stacks.emplace_back(*chain, held);
  }
  const auto chosen = span_of<const int64_t>(rows), which = span_of<const int64_t>(owners);
  require(chosen.size > 0, "there are no rows");
  require(which.size == 0 || which.size == chosen.size, "each row must have an owner");
  const Groups batches({offsets.data(), offsets.size()}, chosen.size);
  require(draws.size() == batches.count(), "each batch must have its draws");

  std::vector<Sample> samples;
  samples.reserve(chosen.size);
  std::vector<Operation> operations;
  operations.reserve(4 * chosen.size);
  for (size_t batch = 0; batch < batches.count(); ++batch) {
    require(draws[batch] != nullptr, "each batch must have its draws");
    for (size_t i = batches.start(batch); i < batches.start(batch + 1); ++i) {
      const Stack& stack = stacks[place_of(which.size ? which[i] : 0, stacks.size())];
      images::draw(samples.emplace_back(stack.sample(chosen[i])), *draws[batch], operations);
      images::refuse_unless(samples[i].result == samples[0].result);
    }
  }

  py::array results = new_results(*given[0].first, chosen.size, samples[0].result);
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
  py::class_<Jpeg>(module, "Jpeg")
      .def_static("decoder_version", images::libjpeg_version)
      .def_static("scan", scan_jpeg);
  py::class_<BoundChain>(module, "Chain")
      .def(py::init(&chain_of))
      .def("run", run_on_array)
      .def("run_on_arrow", run_on_arrow)
      .def("run_on_jpeg", run_on_jpeg)
      .def("run_on_part", run_on_part)
      .def_static("run_on_batches", run_on_batches);
}

}  // namespace tfs::python
