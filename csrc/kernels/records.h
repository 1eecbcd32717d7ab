// Finds and decodes the records of a MindRecord file. No length that a file states is trusted.
#pragma once

#include "span.h"

namespace tfs {

// The bytes [start, stop) of a file.
struct Extent {
  int64_t start;
  int64_t stop;
};

using Bytes = Span<const uint8_t>;

// Throws unless the extent lies within the file.
Bytes bytes_at(Bytes file, Extent extent);

// Fills `records` with those that lie back to back from the start of `area`, each behind its
// little-endian length.
void scan_records(Bytes file, Extent area, Span<Extent> records);

// Cuts each record into `num_fields` values, each behind its big-endian length. Field f of record
// r goes to fields[f * records.size + r].
void split_fields(Bytes file, Span<const Extent> records, size_t num_fields, Span<Extent> fields);

// Copies the values end to end. They must fill `out` exactly.
void join_values(Bytes file, Span<const Extent> values, Span<uint8_t> out);

// How many integers a packed array holds, which is less than its size in bytes.
size_t packed_count(Bytes packed);

// Decodes a packed array: a big-endian count, a 2-bit width code for each integer, and the signed
// little-endian integers. `out` must have that count.
void unpack_integers(Bytes packed, Span<int32_t> out);
void unpack_integers(Bytes packed, Span<int64_t> out);

}  // namespace tfs
