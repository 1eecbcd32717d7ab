// Decodes a part of a JPEG file with libjpeg-turbo, to the pixels that Pillow would give.
#pragma once

#include <optional>

#include "pixels.h"

namespace tfs::images {

// The version of libjpeg-turbo that this build uses, or null if it has none.
const char* libjpeg_version();

// Returns the size of a grey or colour JPEG that has one baseline scan, orderly restart markers and
// an end marker, and nothing for any other file. All markers of the file are looked at, since
// decoding a part would not notice damage below it.
std::optional<Sides> plain_jpeg_sides(Span<const uint8_t> file);

// Writes at least `part` of `out`, which has the file's size. Returns false if libjpeg finds an
// error or warns.
bool decode_jpeg(Span<const uint8_t> file, Box part, Image out);

}  // namespace tfs::images
