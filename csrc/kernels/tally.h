// The non-zero cells of the clients x labels table, without building the table.
#pragma once

#include <vector>

#include "batches.h"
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
    const auto [first, last] = range_of_worker(clients, worker, workers);
    for (size_t client = first; client < last; ++client) {
      const auto own = clients.of(codes, client);
      const auto code_at = [own, num_codes](size_t i) {
        const size_t code = own[i];
        require(code < num_codes, "a code exceeds the number of labels");
        return code;
      };
      in_batches(0, own.size, code_at, [table = counts.data(), &seen](size_t, size_t code) {
        if (table[code]++ == 0) seen.push_back(static_cast<Code>(code));
      });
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
