// Reshuffling every epoch: which samples leave, and writing and reading those that arrive.
#include <cerrno>

#include "../kernels/subsets.h"
#include "../kernels/two_tables.h"
#include "arrays.h"
#include "module.h"

#ifdef _WIN32
#include <io.h>
#else
#include <unistd.h>
#endif

namespace tfs::python {
namespace {

py::array subsets_of(const py::array& offsets, const py::array& subset_offsets, uint64_t key) {
  const OwnedGroups groups(offsets), subsets(subset_offsets);
  const Groups from = groups.groups(), to = subsets.groups();
  require(to.total() <= from.total(), "a subset is larger than its group");
  Output<int64_t> places(to.total());
  without_gil([&] { draw_subsets(from, to, key, places.span); });
  return places.array;
}

void permute_in_place(const py::array& items, const py::array& places, const py::array& order) {
  const auto values = span_of<int64_t>(items), sources = span_of<int64_t>(order);
  const auto targets = span_of<const int64_t>(places);
  without_gil([&] { permute_places(values, targets, sources); });
}

// Fills `out` with rows of two tables of bytes, which are numbered one after the other.
void copy_rows_of_two(const py::array& first, const py::array& second, const py::array& rows,
                      const py::array& out) {
  const auto front = span_of<const uint8_t>(first), back = span_of<const uint8_t>(second);
  const auto chosen = span_of<const int64_t>(rows);
  const auto to = span_of<uint8_t>(out);
  require(first.ndim() == 2 && first.shape(1) > 0, "the table must be a matrix of bytes");
  const auto width = static_cast<size_t>(first.shape(1));
  require(to.size / width >= chosen.size, "the output is too short");
  without_gil([&] { gather_rows_of_two(front, back, width, chosen, to.data); });
}

int64_t write_some(int descriptor, Span<const uint8_t> data, int64_t offset) {
  const size_t size = std::min(data.size, size_t{1} << 30);
#ifdef _WIN32
  if (_lseeki64(descriptor, offset, SEEK_SET) < 0) return -1;
  return _write(descriptor, data.data, static_cast<unsigned>(size));
#else
  return pwrite(descriptor, data.data, size, offset);
#endif
}

// Writes each piece of `data` at its own offset in a file. A Python loop would wait for the GIL
// after every piece, and a write through a memory map cannot report a full disk.
void write_pieces(int descriptor, const py::array& data, const py::array& piece_offsets,
                  const py::array& file_offsets) {
  const auto bytes = span_of<const uint8_t>(data);
  const auto targets = span_of<const int64_t>(file_offsets);
  const OwnedGroups owned(piece_offsets);
  const Groups pieces = owned.over(bytes.size);
  require(targets.size == pieces.count(), "each piece needs one offset");
  const int error = without_gil([&] {
    for (size_t i = 0; i < pieces.count(); ++i) {
      int64_t offset = targets[i];
      for (auto rest = pieces.of(bytes, i); rest.size > 0;) {
        const int64_t written = write_some(descriptor, rest, offset);
        if (written < 0 && errno == EINTR) continue;
        if (written <= 0) return written < 0 ? errno : ENOSPC;
        rest = rest.slice(static_cast<size_t>(written), rest.size);
        offset += written;
      }
    }
    return 0;
  });
  if (error == 0) return;
  errno = error;
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

}  // namespace

void bind_reshuffling(py::module_& module) {
  module.def("draw_subsets", subsets_of, array_arg("offsets"), array_arg("subset_offsets"),
             py::arg("key"));
  module.def("permute_places", permute_in_place, array_arg("items"), array_arg("places"),
             array_arg("order"));
  module.def("copy_rows_of_two", copy_rows_of_two, array_arg("first"), array_arg("second"),
             array_arg("rows"), array_arg("out"));
  module.def("write_pieces", write_pieces, py::arg("descriptor"), array_arg("data"),
             array_arg("piece_offsets"), array_arg("file_offsets"));
}

}  // namespace tfs::python
