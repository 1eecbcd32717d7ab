#include "chain.h"

#include "../kernels/interrupt.h"
#include "../kernels/short_job.h"
#include "colour.h"
#include "geometry.h"
#include "jpeg.h"

namespace tfs::images {
namespace {

TFS_INLINE void interleave_row(const uint8_t* __restrict row, ptrdiff_t channel_stride,
                               ptrdiff_t x_stride, ptrdiff_t count, Pixel* __restrict out) {
  for (ptrdiff_t x = 0; x < count; ++x) {
    const uint8_t* red = row + x * x_stride;
    out[x] = pixel_of(red[0], red[channel_stride], red[2 * channel_stride]);
  }
}

TFS_INLINE void interleave(Source in, Image out) {
  const ptrdiff_t channel_stride = in.channels == 1 ? 0 : in.channel_stride;
  const bool has_gaps = in.y_stride != in.sides[1] * in.x_stride || out.stride != in.sides[1];
  const auto count = has_gaps ? in.sides[1] : static_cast<ptrdiff_t>(area_of(in.sides));
  for (int32_t y = 0; y < (has_gaps ? in.sides[0] : 1); ++y) {
    const uint8_t* row = in.data + y * in.y_stride;
    // With constant strides, the compiler uses vectors.
    if (in.x_stride == 1) {
      interleave_row(row, channel_stride, 1, count, out.row(y));
    } else if (in.x_stride == 3 && channel_stride == 1) {
      interleave_row(row, 1, 3, count, out.row(y));
    } else {
      interleave_row(row, channel_stride, in.x_stride, count, out.row(y));
    }
  }
}

TFS_INLINE void move_pixels(const Trace* trace, Image in, const Pixel* fills, Pixel* out) {
  const auto unchanged = [](Pixel pixel) TFS_INLINE_LAMBDA { return pixel; };
  trace->copy(reinterpret_cast<const uint8_t*>(in.data), in.stride * 4, 4, fills, unchanged, out);
  trace->paint_erasings(fills, out);
}

// Needs the table only for the fills. Bytes stay as they are, and floats are normalised.
template <class T>
TFS_INLINE void move_planes(const Trace* trace, Source in, const Table* table, void* items) {
  T* out = static_cast<T*>(items);
  for (int32_t c = 0; c < in.channels; ++c, out += trace->ys().size * trace->xs().size) {
    const auto change = [by = table->normalisations[c]](T value) TFS_INLINE_LAMBDA {
      return std::is_same_v<T, float> ? static_cast<T>((value - by.mean) / by.deviation) : value;
    };
    const T* fills = table->row<T>(c) + kFirstFill;
    trace->copy(in.data + c * in.channel_stride, in.y_stride, in.x_stride, fills, change, out);
    trace->paint_erasings(fills, out);
  }
}

template <class T>
TFS_INLINE void look_up_bytes(LookUp* look_up, const Trace* trace, Source in, const Table* table,
                              const uint8_t* next, void* items) {
  T* out = static_cast<T*>(items);
  look_up->run(in, *table, next, trace->ys(), trace->xs(), out);
  for (int32_t c = 0; c < table->channels; ++c, out += trace->ys().size * trace->xs().size) {
    trace->paint_erasings(table->row<T>(c) + kFirstFill, out);
  }
}

// Narrows each resize to the window that later operations read. Returns the part of the source that
// is read then.
Box narrow(Span<Operation> operations, Sides result) {
  Box box{{}, result};
  for (size_t i = operations.size; i-- > 0;) {
    Operation& operation = operations[i];
    if (const Crop* crop = operation.as<Crop>()) {
      for (const size_t axis : {kRows, kColumns}) box.first[axis] += crop->first[axis];
    } else if (const Flip* flip = operation.as<Flip>()) {
      const size_t axis = flip->axis;
      box.first[axis] = operation.before[axis] - box.first[axis] - box.sides[axis];
    } else if (Resize* resize = std::get_if<Resize>(&operation.what)) {
      resize->window = box;
      box = part_read(*resize, operation.before, operation.after);
    } else if (!operation.as<Erase>()) {
      box = {{}, operation.before};
    }
  }
  return box;
}

}  // namespace

void draw(Sample& sample, Draws& draws, std::vector<Operation>& operations) {
  const Chain& chain = *sample.chain;
  sample.first_operation = operations.size();
  Plan plan(sample.source.sides, operations);
  chain.step.draw(draws, plan);
  sample.end_operation = operations.size();
  const Span<Operation> own{operations.data() + sample.first_operation,
                            sample.end_operation - sample.first_operation};
  for (const Operation& operation : own) {
    const Pad* pad = operation.as<Pad>();
    const Erase* erase = operation.as<Erase>();
    if (erase || (pad && pad->mode == Padding::kConstant)) {
      require((erase ? erase->fill : pad->fill) < chain.fills.size(), "the chain lacks a fill");
    }
    require(!chain.takes_floats || operation.is_move(), "floats can only be moved");
  }
  sample.result = plan.sides();
  sample.part = narrow(own, sample.result);
}

Source Renderer::with_only(Source pixels, Box part, Sides whole) {
  require(pixels.sides == part.sides && (pixels.channels == 1 || pixels.channels == 3),
          "the pixels do not fit the part");
  const Image image = canvases_.next(whole);
  run_simd<interleave>(pixels, image.part(part));
  return source_of(image);
}

Image Renderer::as_pixels(Source source) {
  require(source.channels == 1 || source.channels == 3, "the image is neither grey nor RGB");
  const ptrdiff_t extent = (source.sides[0] - 1) * source.y_stride + source.sides[1] * 4;
  const bool is_pixels = source.channels == 3 && source.channel_stride == 1 &&
                         source.x_stride == 4 && source.y_stride > 0 && source.y_stride % 4 == 0 &&
                         reinterpret_cast<uintptr_t>(source.data) % 4 == 0 &&
                         extent <= source.end - source.data && extent <= INT32_MAX;
  if (is_pixels) {  // The kernels do not write to their input.
    auto* pixels = reinterpret_cast<Pixel*>(const_cast<uint8_t*>(source.data));
    return {pixels, source.y_stride / 4, source.sides};
  }
  const Image out = canvases_.next(source.sides);
  run_simd<interleave>(source, out);
  return out;
}

Image Renderer::moved(const Chain& chain, Source source, Span<const Operation> moves) {
  for (; moves.size > 0 && moves[0].as<Crop>(); moves = moves.slice(1, moves.size)) {
    source = source.part({moves[0].as<Crop>()->first, moves[0].after});
  }
  const Image in = as_pixels(source);
  if (moves.size == 0) return in;
  const Image out = canvases_.next(moves[moves.size - 1].after);
  trace_.follow(moves, out.sides);
  trace_.find_stretches();
  run_simd<move_pixels>(&trace_, in, chain.fills.data(), out.data);
  return out;
}

void Renderer::render(const Sample& sample, Span<const Operation> all_operations,
                      const uint8_t* next, void* out) {
  const Chain& chain = *sample.chain;
  const auto operations = all_operations.slice(sample.first_operation, sample.end_operation);
  Source source = sample.source;
  if (sample.jpeg.size > 0) {
    const Image decoded = canvases_.next(source.sides);
    refuse_unless(decode_jpeg(sample.jpeg, sample.part, decoded));
    source = source_of(decoded);
  }

  size_t first_move = 0;
  for (size_t i = 0; i < operations.size; ++i) {
    const Operation& operation = operations[i];
    if (operation.is_move()) continue;
    const Image in = moved(chain, source, operations.slice(first_move, i));
    const Resize* resize = operation.as<Resize>();
    const Image result = resize ? resizer_.apply(*resize, in, operation.after, canvases_)
                                : canvases_.next(operation.after);
    if (const Warp* warp = operation.as<Warp>()) apply(*warp, in, result);
    if (const Adjust* adjust = operation.as<Adjust>()) apply(*adjust, in, result);
    source = source_of(result);
    first_move = i + 1;
  }

  const Span<const Operation> moves = operations.slice(first_move, operations.size);
  const Table* table = &chain.table;
  if (table->items == nullptr) {
    const Image result = moved(chain, source, moves);
    for (ptrdiff_t y = 0, width = result.sides[1]; y < result.sides[0]; ++y) {
      std::copy_n(result.row(y), width, static_cast<Pixel*>(out) + y * width);
    }
    return;
  }
  require(table->channels <= source.channels, "the image has fewer channels than the table");
  source.channels = table->channels;
  trace_.follow(moves, moves.size > 0 ? moves[moves.size - 1].after : source.sides);
  if (chain.takes_floats) {
    trace_.find_stretches();
    run_simd<move_planes<float>>(&trace_, source, table, out);
  } else if (table->keeps_bytes) {
    trace_.find_stretches();
    run_simd<move_planes<uint8_t>>(&trace_, source, table, out);
  } else if (table->item_size == 4) {
    run_simd<look_up_bytes<uint32_t>>(&look_up_, &trace_, source, table, next, out);
  } else if (table->item_size == 1) {
    look_up_bytes<uint8_t>(&look_up_, &trace_, source, table, next, out);
  } else if (table->item_size == 2) {
    look_up_bytes<uint16_t>(&look_up_, &trace_, source, table, next, out);
  } else {
    look_up_bytes<uint64_t>(&look_up_, &trace_, source, table, next, out);
  }
}

Renderer& renderer_of_thread() {
  constexpr size_t kMaxKeptBytes = size_t{32} << 20;
  thread_local Renderer renderer;
  if (renderer.num_bytes() > kMaxKeptBytes) renderer = {};
  return renderer;
}

void render_all(Span<const Sample> samples, Span<const Operation> operations, size_t result_bytes,
                uint8_t* out, size_t max_threads) {
  // Work is counted in bytes written. The factors say how long other work takes in those units.
  constexpr size_t kPieceWork = size_t{1} << 17, kWorkPerThread = size_t{1} << 20;
  size_t work = samples.size * result_bytes;
  for (const Operation& each : operations) work += each.is_move() ? 0 : 24 * area_of(each.before);
  for (const Sample& sample : samples) work += 64 * sample.jpeg.size;
  const size_t threads = std::min(max_threads, work / kWorkPerThread);
  const size_t per_piece = 1 + (threads > 1 ? kPieceWork : 32 * kPieceWork) * samples.size / work;
  run_pieces((samples.size + per_piece - 1) / per_piece, threads, [&](size_t piece) {
    const size_t first = piece * per_piece, last = std::min(first + per_piece, samples.size);
    Renderer& renderer = renderer_of_thread();
    for (size_t i = first; i < last; ++i) {
      const uint8_t* next = samples[std::min(i + 1, last - 1)].source.data;
      renderer.render(samples[i], operations, next, out + i * result_bytes);
    }
    check_interrupt((last - first) * result_bytes);
  });
}

}  // namespace tfs::images
