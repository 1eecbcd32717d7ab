#include "dealing.h"

#include <functional>
#include <numeric>
#include <queue>
#include <tuple>
#include <utility>

#include "parallel.h"
#include "shares.h"
#include "urns.h"

namespace tfs {
namespace {

// The mixes are never drawn. Draws from a Dirichlet mix follow a Polya urn, in which a class has
// the weight alpha + (times drawn before); leaving a class out of the urn renormalises the mix.
// So time and memory follow the samples, not clients x classes.
template <class Urn>
void draw_in_turns(const Groups& classes, const Groups& clients, Span<const int64_t> turns, Urn urn,
                   uint64_t key, Span<int64_t> owners) {
  std::vector<size_t> left(classes.count());
  for (size_t k = 0; k < classes.count(); ++k) left[k] = classes.size(k);
  std::vector<size_t> history, history_sizes(clients.count());
  interruptible_resize(history, turns.size);
  Random random(key);
  for (size_t turn = 0, draws = 0; turn < turns.size; ++turn) {
    const auto client = static_cast<size_t>(turns[turn]);
    require(client < clients.count() && history_sizes[client] < clients.size(client),
            "a client has too many turns");
    size_t* drawn = history.data() + clients.start(client);
    size_t& num_drawn = history_sizes[client];
    size_t k = 0;
    // A class that has run out is removed when it is drawn, and the draw is repeated.
    for (;;) {
      if (++draws % InterruptScope::kStepsPerCheck == 0) check_interrupt();
      const auto earlier = static_cast<double>(num_drawn);
      if (random.uniform() * (earlier + urn.weight()) < earlier) {
        size_t& entry = drawn[random.below(num_drawn)];
        if (left[k = entry] > 0) break;
        entry = drawn[--num_drawn];
      } else {
        if (left[k = urn.draw(random)] > 0) break;
        urn.remove_drawn();
      }
    }
    drawn[num_drawn++] = k;
    owners[classes.start(k) + --left[k]] = static_cast<int64_t>(client);
  }
  for (size_t k = 0; k < classes.count(); ++k) std::fill_n(classes.of(owners, k).data, left[k], -1);
}

}  // namespace

void shuffle_groups(Span<int64_t> items, const Groups& groups, uint64_t key, size_t max_threads) {
  const size_t workers = workers_for(items.size, max_threads);
  run_workers(workers, [&](size_t worker) {
    const auto [first, last] = range_of_worker(groups, worker, workers);
    for (size_t g = first; g < last; ++g) {
      Random random(subkey(key, g));
      interruptible_shuffle(random, groups.of(items, g));
    }
  });
}

void draw_from_mixes(const Groups& classes, const Groups& clients, Span<const int64_t> turns,
                     Span<const double> alphas, uint64_t key, Span<int64_t> owners) {
  require(turns.size <= owners.size, "there are more turns than samples");
  check_alphas(alphas, classes.count());
  if (alphas.size == 1) {
    draw_in_turns(classes, clients, turns, EvenUrn(classes, alphas[0]), key, owners);
  } else {
    draw_in_turns(classes, clients, turns, WeightedUrn(alphas), key, owners);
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
    interruptible_shuffle(random, Span<size_t>{clients.data(), clients.size()});
    for (size_t pair = 0; pair + 1 < clients.size(); pair += 2) {
      const auto for_both_clients = [&](auto visit) {
        for (const size_t client : {clients[pair], clients[pair + 1]}) {
          for (int64_t& k : class_sets.slice(client * set_size, (client + 1) * set_size)) {
            visit(k, holders[static_cast<size_t>(k)]);
          }
        }
      };
      check_interrupt(2 * set_size);
      // The two share out anew the classes that only one of them holds.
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
  std::vector<std::pair<int64_t, size_t>> items;
  interruptible_resize(items, sizes.size);
  for (size_t i = 0; i < sizes.size; ++i) {
    require(sizes[i] >= 0, "sizes must not be negative");
    items[i] = {-sizes[i], i};
  }
  std::sort(items.begin(), items.end(), [](const auto& a, const auto& b) {
    check_interrupt(1);
    return a < b;
  });

  using Bin = std::tuple<uint64_t, size_t, size_t>;  // Load, items, number.
  std::priority_queue<Bin, std::vector<Bin>, std::greater<>> lightest;
  interruptible_for(0, std::min(num_bins, sizes.size),
                    [&](size_t bin) { lightest.emplace(0, 0, bin); });
  for (const auto& [negated_size, item] : items) {
    check_interrupt(1);
    const auto [load, count, bin] = lightest.top();
    lightest.pop();
    lightest.emplace(load + static_cast<uint64_t>(-negated_size), count + 1, bin);
    bins[item] = static_cast<int64_t>(bin);
  }
}

}  // namespace tfs
