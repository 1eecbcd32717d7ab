// The steps that a chain of image operations is built from.
#include <pybind11/stl.h>

#include "../images/choices.h"
#include "../images/colour.h"
#include "../images/geometry.h"
#include "../images/moves.h"
#include "../images/resizing.h"
#include "arrays.h"
#include "module.h"

namespace tfs::python {

void bind_image_steps(py::module_& module) {
  using namespace images;
  using namespace pybind11::literals;
  py::enum_<Padding>(module, "Padding")
      .value("constant", Padding::kConstant)
      .value("edge", Padding::kEdge)
      .value("reflect", Padding::kReflect)
      .value("symmetric", Padding::kSymmetric);
  py::enum_<Filter>(module, "Filter")
      .value("nearest", Filter::kNearest)
      .value("bilinear", Filter::kBilinear)
      .value("bicubic", Filter::kBicubic)
      .value("lanczos", Filter::kLanczos);
  py::enum_<Adjustment>(module, "Adjustment")
      .value("brightness", Adjustment::kBrightness)
      .value("contrast", Adjustment::kContrast)
      .value("saturation", Adjustment::kSaturation)
      .value("hue", Adjustment::kHue)
      .value("sharpness", Adjustment::kSharpness)
      .value("grayscale", Adjustment::kGrayscale)
      .value("solarize", Adjustment::kSolarize)
      .value("posterize", Adjustment::kPosterize)
      .value("invert", Adjustment::kInvert)
      .value("autocontrast", Adjustment::kAutocontrast)
      .value("equalize", Adjustment::kEqualize);
  py::class_<Border>(module, "Border")
      .def(py::init<Padding, uint32_t, bool>(), "mode"_a, "fill"_a, "mirrors_once"_a);
  py::class_<Resampling>(module, "Resampling")
      .def(py::init<Filter, bool>(), "filter"_a, "may_start_vertically"_a);
  py::class_<Sampling>(module, "Sampling")
      .def(py::init<Filter, Pixel, bool>(), "filter"_a, "fill"_a, "is_v2"_a);

  py::class_<Step>(module, "Step")
      .def_static("pad", images::pad)
      .def_static("center_crop", center_crop)
      .def_static("random_crop", random_crop)
      .def_static("flip", images::flip)
      .def_static("erase", images::erase)
      .def_static("resize", images::resize)
      .def_static("resize_shorter_side", resize_shorter_side)
      .def_static("random_resized_crop", random_resized_crop)
      .def_static("adjust", images::adjust)
      .def_static("color_jitter", color_jitter)
      .def_static("rotate", images::rotate)
      .def_static("random_rotation", random_rotation)
      .def_static("shear", shear)
      .def_static("translate", translate)
      .def_static("random_affine", random_affine)
      .def_static("sequence", sequence)
      .def_static("sometimes", sometimes)
      .def_static("one_of", one_of)
      .def_static("weighted", weighted)
      .def_static("sub_policy", sub_policy);
}

}  // namespace tfs::python
