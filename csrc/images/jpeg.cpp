#include "jpeg.h"

#include <csetjmp>
#include <cstdio>
#include <cstring>

#ifdef TFS_LIBJPEG
#include <jpeglib.h>
#endif

namespace tfs::images {
namespace {

// A marker is the byte 0xFF and one of these.
enum Marker : uint8_t {
  kBaselineFrame = 0xC0,
  kHuffmanTables = 0xC4,
  kFirstRestart = 0xD0,
  kStartOfImage = 0xD8,
  kEndOfImage = 0xD9,
  kStartOfScan = 0xDA,
  kQuantisationTables = 0xDB,
  kRestartInterval = 0xDD,
  kFirstApplication = 0xE0,
  kLastApplication = 0xEF,
  kComment = 0xFE,
};

int32_t big_endian(const uint8_t* bytes) { return bytes[0] << 8 | bytes[1]; }

struct Frame {
  Sides sides{};
  size_t components = 0;
  size_t num_units = 0;  // The coded units, among which the restart markers are spread.
};

// Returns a frame without components if the segment is not one of the usual kind.
Frame frame_of(Span<const uint8_t> segment) {
  if (segment.size < 6 || segment[0] != 8) return {};
  Frame frame{{big_endian(&segment[1]), big_endian(&segment[3])}, segment[5], 1};
  if ((frame.components != 1 && frame.components != 3) ||
      segment.size != 6 + 3 * frame.components) {
    return {};
  }
  for (const size_t axis : {kRows, kColumns}) {
    int32_t blocks = 1;
    for (size_t c = 0; frame.components > 1 && c < frame.components; ++c) {
      blocks = std::max(blocks, segment[7 + 3 * c] >> (axis == kRows ? 0 : 4) & 15);
    }
    frame.num_units *= static_cast<size_t>((frame.sides[axis] + 8 * blocks - 1) / (8 * blocks));
  }
  return frame.num_units > 0 ? frame : Frame{};
}

// Returns whether coded data has exactly these restart markers, and then the end marker.
bool is_orderly_scan(const uint8_t* at, const uint8_t* end, size_t num_restarts) {
  for (size_t seen = 0;; at += 2) {
    at = static_cast<const uint8_t*>(std::memchr(at, 0xFF, static_cast<size_t>(end - at)));
    if (at == nullptr || end - at < 2) return false;
    if (at[1] == kEndOfImage) return seen == num_restarts;
    if (at[1] != 0 && at[1] != kFirstRestart + seen++ % 8) return false;
  }
}

#ifdef TFS_LIBJPEG
// By default libjpeg prints its warnings, and ends the process on an error.
struct QuietErrors : jpeg_error_mgr {
  std::jmp_buf way_out;

  [[noreturn]] static void leave(j_common_ptr decoder) {
    std::longjmp(static_cast<QuietErrors*>(decoder->err)->way_out, 1);
  }
  static void leave_on_warning(j_common_ptr decoder, int level) {
    if (level < 0) leave(decoder);
  }
};

// libjpeg may jump out of this function, so nothing in it has a destructor.
bool read_part(jpeg_decompress_struct& decoder, Span<const uint8_t> file, Box part, Image out) {
  jpeg_create_decompress(&decoder);
  jpeg_mem_src(&decoder, file.data, static_cast<unsigned long>(file.size));
  jpeg_read_header(&decoder, TRUE);
  decoder.out_color_space = JCS_EXT_RGBX;
  if (decoder.image_height != static_cast<JDIMENSION>(out.sides[0]) ||
      decoder.image_width != static_cast<JDIMENSION>(out.sides[1])) {
    return false;
  }
  jpeg_start_decompress(&decoder);

  // Colours are interpolated between neighbours, so the outermost decoded columns would differ.
  // libjpeg also interpolates in another way if it gets only a few columns.
  constexpr int32_t kMargin = 8;
  const int32_t end = std::min(part.first[1] + part.sides[1] + kMargin, out.sides[1]);
  auto left = static_cast<JDIMENSION>(std::max(part.first[1] - kMargin, 0));
  auto width = static_cast<JDIMENSION>(end) - left;
  jpeg_crop_scanline(&decoder, &left, &width);  // It moves `left` to the edge of a block.
  if (part.first[0] > 0) jpeg_skip_scanlines(&decoder, static_cast<JDIMENSION>(part.first[0]));

  const auto bottom = static_cast<JDIMENSION>(part.first[0] + part.sides[0]);
  while (decoder.output_scanline < bottom) {
    JSAMPROW rows[16];
    const JDIMENSION count = std::min<JDIMENSION>(16, bottom - decoder.output_scanline);
    for (JDIMENSION i = 0; i < count; ++i) {
      rows[i] = reinterpret_cast<JSAMPROW>(out.row(decoder.output_scanline + i) + left);
    }
    if (jpeg_read_scanlines(&decoder, rows, count) == 0) return false;
  }
  return true;
}

bool try_to_read_part(jpeg_decompress_struct& decoder, QuietErrors& errors,
                      Span<const uint8_t> file, Box part, Image out) {
  if (setjmp(errors.way_out) != 0) return false;
  return read_part(decoder, file, part, out);
}
#endif

}  // namespace

std::optional<Sides> plain_jpeg_sides(Span<const uint8_t> file) {
  if (file.size < 2 || file[0] != 0xFF || file[1] != kStartOfImage) return {};
  Frame frame;
  size_t restart_interval = 0;
  for (size_t at = 2; at + 4 <= file.size && file[at] == 0xFF;) {
    const uint8_t marker = file[at + 1];
    const size_t end = at + 2 + static_cast<size_t>(big_endian(&file[at + 2]));
    if (end < at + 4 || end > file.size) return {};
    const Span<const uint8_t> segment = file.slice(at + 4, end);
    if (marker == kStartOfScan) {
      if (frame.components == 0 || segment.size == 0 || segment[0] != frame.components) return {};
      const size_t num_restarts = restart_interval ? (frame.num_units - 1) / restart_interval : 0;
      if (!is_orderly_scan(segment.end(), file.end(), num_restarts)) return {};
      return frame.sides;
    }
    if (marker == kBaselineFrame && frame.components == 0) {
      frame = frame_of(segment);
      if (frame.components == 0) return {};
    } else if (marker == kRestartInterval && segment.size == 2) {
      restart_interval = static_cast<size_t>(big_endian(segment.data));
    } else if (marker != kHuffmanTables && marker != kQuantisationTables && marker != kComment &&
               (marker < kFirstApplication || marker > kLastApplication)) {
      return {};
    }
    at = end;
  }
  return {};
}

#ifdef TFS_LIBJPEG
#define TFS_QUOTED(text) #text
#define TFS_TEXT_OF(macro) TFS_QUOTED(macro)
const char* libjpeg_version() { return TFS_TEXT_OF(LIBJPEG_TURBO_VERSION); }

bool decode_jpeg(Span<const uint8_t> file, Box part, Image out) {
  jpeg_decompress_struct decoder{};
  QuietErrors errors;
  decoder.err = jpeg_std_error(&errors);
  errors.error_exit = QuietErrors::leave;
  errors.emit_message = QuietErrors::leave_on_warning;
  const bool is_decoded = try_to_read_part(decoder, errors, file, part, out);
  jpeg_destroy_decompress(&decoder);
  return is_decoded;
}
#else
const char* libjpeg_version() { return nullptr; }

bool decode_jpeg(Span<const uint8_t>, Box, Image) { return false; }
#endif

}  // namespace tfs::images
