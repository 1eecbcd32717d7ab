// Reshuffling every epoch: which samples leave, and writing those that arrive.
#include <cerrno>

#include "../kernels/subsets.h"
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
  module.def("write_pieces", write_pieces, py::arg("descriptor"), array_arg("data"),
             array_arg("piece_offsets"), array_arg("file_offsets"));
}

}  // namespace tfs::python
