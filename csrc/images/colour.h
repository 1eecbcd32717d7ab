// Adjustments of colour, with the pixels of Pillow's ImageEnhance and ImageOps.
#pragma once

#include "plan.h"

namespace tfs::images {

// `amount` is the factor of an enhancement, the turn of the hue as a share of the circle, the
// threshold of solarizing, or the bits that posterizing keeps.
Step adjust(Adjustment kind, double amount);

// The bounds are those of brightness, contrast, saturation and hue.
Step color_jitter(std::array<std::optional<Bounds>, 4> bounds);

// `out` has the size of `in`, and no gaps between its rows.
void apply(const Adjust& adjust, Image in, Image out);

}  // namespace tfs::images
