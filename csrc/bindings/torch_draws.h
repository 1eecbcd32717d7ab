// Draws that torch's own functions make. They need the GIL.
#pragma once

#include <pybind11/stl.h>

#include "../images/draws.h"
#include "arrays.h"

namespace tfs::python {

// `functions` is a `DrawFunctions` of images/_draws.py. They write to tensors of one element, which
// are read here through arrays that share their memory.
class TorchDraws final : public images::Draws {
 public:
  explicit TorchDraws(const py::object& functions)
      : fill_integer_(functions.attr("fill_integer")),
        fill_float_(functions.attr("fill_float")),
        choose_(functions.attr("choose")),
        exp_(functions.attr("exp")),
        integer_array_(functions.attr("integer")),
        float_array_(functions.attr("float")),
        integer_(span_of<const int32_t>(integer_array_)),
        float_(span_of<const float>(float_array_)) {
    require(integer_.size == 1 && float_.size == 1, "a draw is one number");
  }

  int32_t below(int32_t count) override {
    fill_integer_(0, count);
    const int32_t drawn = integer_[0];
    require(drawn >= 0 && drawn < count, "a draw lies outside its range");
    return drawn;
  }

  float unit() override {
    fill_float_();
    return float_[0];
  }

  float uniform(images::Bounds bounds) override {
    fill_float_(bounds[0], bounds[1]);
    return float_[0];
  }

  size_t choose(const std::vector<double>& weights, bool by_python) override {
    return choose_(weights, by_python).cast<size_t>();
  }

  float exp(float power) override { return exp_(power).cast<float>(); }

 private:
  py::object fill_integer_, fill_float_, choose_, exp_;
  py::array integer_array_, float_array_;
  Span<const int32_t> integer_;
  Span<const float> float_;
};

}  // namespace tfs::python
