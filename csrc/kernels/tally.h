// The non-zero cells of the clients x labels table, without building the table.
#pragma once

#include <vector>

#include "parallel.h"

namespace tfs {

struct Cell {
  int64_t client;
  int64_t code;
  int64_t count;
};

// `codes` holds each client's labels in turn. The cells come sorted by client, then code.
template <class Code>
std::vector<Cell> tally(Span<const Code> codes, const Groups& clients, size_t num_codes,
                        size_t max_threads) {
  const size_t workers = workers_for(codes.size, max_threads);
  std::vector<std::vector<Cell>> parts(workers);
  run_workers(workers, [&](size_t worker) {
    std::vector<int64_t> counts(num_codes);
    std::vector<Code> seen;
    std::vector<Cell> cells;
    const auto [first, last] = share_of(clients, worker, workers);
    for (size_t client = first; client < last; ++client) {
      for (const Code code : clients.of(codes, client)) {
        require(code < counts.size(), "a code exceeds the number of labels");
        if (counts[code]++ == 0) seen.push_back(code);
      }
      std::sort(seen.begin(), seen.end());
      for (const Code code : seen) {
        cells.push_back({static_cast<int64_t>(client), code, counts[code]});
        counts[code] = 0;
      }
      seen.clear();
    }
    parts[worker] = std::move(cells);
  });
  std::vector<Cell> cells = std::move(parts[0]);
  for (size_t worker = 1; worker < workers; ++worker) {
    cells.insert(cells.end(), parts[worker].begin(), parts[worker].end());
  }
  return cells;
}

}  // namespace tfs
