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

// Appends the operations for an image of this size, and returns the size of the result.
Sides draw(const Chain& chain, Sides sides, Draws& draws, std::vector<Operation>& operations);

// Narrows each resize to the window that later operations read. Returns the part of the source that
// is read then, outside of which it need not hold any pixels.
Box narrow(Span<Operation> operations, Sides result);

// One thread's work space.
class Renderer {
 public:
  // Writes the result as channel, row and column. `next` is a source to fetch meanwhile.
  void render(const Chain& chain, Source source, Span<const Operation> operations,
              const uint8_t* next, void* out);

  size_t num_bytes() const { return canvases_.capacity() * sizeof(Pixel); }

 private:
  Image as_pixels(Source source);
  Image moved(const Chain& chain, Source source, Span<const Operation> moves);

  Canvases canvases_;
  Trace trace_;
  Resizer resizer_;
  LookUp look_up_;
};

struct Sample {
  const Chain* chain;
  Source source;
  size_t first_operation, end_operation;
};

// Renders the samples one after another into `out`. Each result has `result_bytes`.
void render_all(Span<const Sample> samples, Span<const Operation> operations, size_t result_bytes,
                uint8_t* out, size_t max_threads);

// Returns this thread's renderer, which keeps its memory from call to call unless that is large.
Renderer& renderer_of_thread();

}  // namespace tfs::images
