// A chain is a run of steps, and a table that turns the bytes of their result into final values.
#pragma once

#include "look_up.h"
#include "moves.h"
#include "resizing.h"

namespace tfs::images {

struct Chain {
  Step step;
  // The colours that padding and erasing fill with, for where a later operation needs pixels.
  std::vector<Pixel> fills;
  // Without items, the result is an image of `Pixel`s.
  Table table;
  // If the source holds floats, they are normalised, and only the fills come from the table.
  bool takes_floats;
};

// An image to transform, and what has been drawn for it.
struct Sample {
  const Chain* chain = nullptr;
  // If there is a `jpeg`, the source has only a size.
  Source source{};
  Span<const uint8_t> jpeg{};

  size_t first_operation = 0, end_operation = 0;
  Sides result{};
  Box part{};  // All that the operations read of the source.
};

// Draws the sample's operations from its size, appends them, and fills in the rest of the sample.
void draw(Sample& sample, Draws& draws, std::vector<Operation>& operations);

// One thread's work space.
class Renderer {
 public:
  // Writes the result as channel, row and column. `next` is a source to fetch meanwhile.
  void render(const Sample& sample, Span<const Operation> all_operations, const uint8_t* next,
              void* out);

  // Returns a source of the size `whole`, of which only `part` is filled, with these pixels. It
  // lasts until the end of the next `render`.
  Source with_only(Source pixels, Box part, Sides whole);

  size_t num_bytes() const { return canvases_.capacity() * sizeof(Pixel); }

 private:
  Image as_pixels(Source source);
  Image moved(const Chain& chain, Source source, Span<const Operation> moves);

  Canvases canvases_;
  Trace trace_;
  Resizer resizer_;
  LookUp look_up_;
};

// Renders the samples one after another into `out`. Each result has `result_bytes`.
void render_all(Span<const Sample> samples, Span<const Operation> operations, size_t result_bytes,
                uint8_t* out, size_t max_threads);

// Returns this thread's renderer, which keeps its memory from call to call unless that is large.
Renderer& renderer_of_thread();

}  // namespace tfs::images
