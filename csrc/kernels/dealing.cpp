#include "dealing.h"

#include <functional>
#include <numeric>
#include <queue>
#include <tuple>
#include <utility>

#include "parallel.h"
#include "random.h"

namespace tfs {

void shuffle_groups(Span<int64_t> items, const Groups& groups, uint64_t key, size_t max_threads) {
  const size_t workers = workers_for(items.size, max_threads);
  run_workers(workers, [&](size_t worker) {
    const auto [first, last] = range_of_worker(groups, worker, workers);
    for (size_t g = first; g < last; ++g) Random(subkey(key, g)).shuffle(groups.of(items, g));
  });
}

// The mixes are never drawn. Draws from a Dirichlet mix follow a Polya urn, in which a class has
// the weight alpha + (times drawn before); leaving a class out of the urn renormalises the mix.
// So time and memory follow the samples, not clients x classes.
void draw_from_mixes(const Groups& classes, const Groups& clients, Span<const int64_t> turns,
                     double alpha, uint64_t key, Span<int64_t> owners) {
  require(alpha > 0 && turns.size == owners.size, "alpha must be positive, with one turn each");
  std::vector<size_t> left(classes.count()), open;
  for (size_t k = 0; k < classes.count(); ++k) {
    left[k] = classes.size(k);
    if (left[k] > 0) open.push_back(k);
  }
  std::vector<size_t> history(turns.size), history_sizes(clients.count());
  Random random(key);
  for (const int64_t turn : turns) {
    const auto client = static_cast<size_t>(turn);
    require(client < clients.count() && history_sizes[client] < clients.size(client),
            "a client has too many turns");
    size_t* drawn = history.data() + clients.start(client);
    size_t& num_drawn = history_sizes[client];
    size_t k = 0;
    // A class that has run out is removed from the list when it is drawn, and the draw is repeated.
    for (;;) {
      const auto earlier = static_cast<double>(num_drawn);
      const double weight = earlier + alpha * static_cast<double>(open.size());
      if (random.uniform() * weight < earlier) {
        size_t& entry = drawn[random.below(num_drawn)];
        if (left[k = entry] > 0) break;
        entry = drawn[--num_drawn];
      } else {
        size_t& entry = open[random.below(open.size())];
        if (left[k = entry] > 0) break;
        entry = open.back();
        open.pop_back();
      }
    }
    drawn[num_drawn++] = k;
    owners[classes.start(k) + --left[k]] = turn;
  }
}

void swap_classes(Span<int64_t> class_sets, size_t set_size, size_t num_classes, uint64_t key) {
  require(set_size > 0 && class_sets.size % set_size == 0, "class_sets must be of equal size");
  for (const int64_t k : class_sets)
    require(static_cast<uint64_t>(k) < num_classes, "no such class");
  // Each sweep halves, about, what remains of the starting pattern.
  constexpr int kSweeps = 24;
  std::vector<size_t> clients(class_sets.size / set_size);
  std::iota(clients.begin(), clients.end(), size_t{0});
  std::vector<uint8_t> holders(num_classes);
  std::vector<int64_t*> places;
  Random random(key);
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    random.shuffle(Span<size_t>{clients.data(), clients.size()});
    for (size_t pair = 0; pair + 1 < clients.size(); pair += 2) {
      const auto for_both_clients = [&](auto visit) {
        for (const size_t client : {clients[pair], clients[pair + 1]}) {
          for (int64_t& k : class_sets.slice(client * set_size, (client + 1) * set_size)) {
            visit(k, holders[static_cast<size_t>(k)]);
          }
        }
      };
      // The two redeal the classes that only one of them holds.
      places.clear();
      for_both_clients([](int64_t&, uint8_t& count) { ++count; });
      for_both_clients([&](int64_t& k, uint8_t& count) {
        if (std::exchange(count, uint8_t{0}) == 1) places.push_back(&k);
      });
      for (size_t i = 0; i < places.size(); ++i) {
        std::swap(*places[i], *places[i + random.below(places.size() - i)]);
      }
    }
  }
}

void pack_by_size(Span<const int64_t> sizes, size_t num_bins, Span<int64_t> bins) {
  require(num_bins > 0, "there must be a bin");
  std::vector<std::pair<int64_t, size_t>> items(sizes.size);
  for (size_t i = 0; i < sizes.size; ++i) {
    require(sizes[i] >= 0, "sizes must not be negative");
    items[i] = {-sizes[i], i};
  }
  std::sort(items.begin(), items.end());

  using Bin = std::tuple<uint64_t, size_t, size_t>;  // Load, items, number.
  std::priority_queue<Bin, std::vector<Bin>, std::greater<>> lightest;
  for (size_t bin = 0; bin < std::min(num_bins, sizes.size); ++bin) lightest.emplace(0, 0, bin);
  for (const auto& [negated_size, item] : items) {
    const auto [load, count, bin] = lightest.top();
    lightest.pop();
    lightest.emplace(load + static_cast<uint64_t>(-negated_size), count + 1, bin);
    bins[item] = static_cast<int64_t>(bin);
  }
}

}  // namespace tfs
