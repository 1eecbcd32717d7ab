// Carries out an exchange on indices: cuts runs from each client's clusters and places them.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "batches.h"
#include "parallel.h"
#include "random.h"

namespace tfs {

// `count` members of `cluster`, written at `target` of the output; passed over if that is negative.
struct Run {
  int64_t cluster;
  int64_t count;
  int64_t target;
};

template <class Code>
struct Routing {
  Span<const int64_t> members;  // Each client's samples in turn,
  Span<const Code> codes;       // and their clusters.
  Groups clients;
  size_t num_codes;
  Span<const Run> runs;  // By client, then cluster, then in the order of cutting.
  Groups runs_by_client;
  Span<const int64_t> kept_targets;  // Where each client's own samples go; empty for nowhere.
  bool keep_all;                     // Senders keep what they send, too.
  std::optional<uint64_t> key;       // Cuts at random rather than from the front. Frozen.
};

namespace detail {

template <class Code>
class Router {
 public:
  Router(const Routing<Code>& job, Span<int64_t> out)
      : job_(job), out_(out), bucket_of_(job.num_codes, 0) {}

  void route(size_t client) {
    const auto members = job_.clients.of(job_.members, client);
    const auto runs = job_.runs_by_client.of(job_.runs, client);
    stays_.assign(members.size, 1);
    size_t num_cut = 0;
    if (runs.size > 0) {
      fill_buckets(runs, job_.clients.of(job_.codes, client));
      num_cut = cut_runs(client, runs, members);
    }
    if (job_.kept_targets.size == 0) return;
    if (job_.keep_all || num_cut == 0) {
      std::copy(members.begin(), members.end(), place(job_.kept_targets[client], members.size));
      return;
    }
    int64_t* kept = place(job_.kept_targets[client], members.size - num_cut);
    // Every member is written, and overwritten unless it stays. So stop at the last that stays.
    size_t last = members.size, written = 0;
    while (last > 0 && !stays_[last - 1]) --last;
    in_batches(
        0, last, [stays = stays_.data()](size_t i) { return size_t{stays[i]}; },
        [&written](size_t stays) { return std::exchange(written, written + stays); },
        [=](size_t i, size_t at) { kept[at] = members[i]; });
  }

 private:
  int64_t* place(int64_t target, size_t count) const {
    require(target >= 0 && count <= out_.size && static_cast<size_t>(target) <= out_.size - count,
            "a run lies outside the output");
    return out_.data + target;
  }

  // Groups the client's positions by cluster. Clusters without a run share bucket 0.
  void fill_buckets(Span<const Run> runs, Span<const Code> codes) {
    size_t num_buckets = 1;
    for (const Run& run : runs) {
      require(static_cast<uint64_t>(run.cluster) < job_.num_codes, "a run has no such cluster");
      size_t& bucket = bucket_of_[static_cast<size_t>(run.cluster)];
      if (bucket == 0) bucket = num_buckets++;
    }
    starts_.assign(num_buckets + 2, 0);
    size_t* starts = starts_.data();
    const auto bucket_at = [codes, table = bucket_of_.data(), limit = job_.num_codes](size_t i) {
      const size_t code = codes[i];
      require(code < limit, "a code exceeds the number of clusters");
      return table[code];
    };
    in_batches(0, codes.size, bucket_at, [=](size_t, size_t bucket) { ++starts[bucket + 2]; });
    for (size_t b = 2; b < starts_.size(); ++b) starts[b] += starts[b - 1];
    interruptible_resize(positions_, codes.size);
    in_batches(
        0, codes.size, bucket_at, [=](size_t bucket) { return starts[bucket + 1]++; },
        [positions = positions_.data()](size_t i, size_t at) { positions[at] = i; });
  }

  size_t cut_runs(size_t client, Span<const Run> runs, Span<const int64_t> members) {
    size_t num_cut = 0;
    uint8_t* stays = stays_.data();
    for (const Run* run = runs.begin(); run != runs.end();) {
      const int64_t cluster = run->cluster;
      const size_t bucket = std::exchange(bucket_of_[static_cast<size_t>(cluster)], 0);
      require(bucket != 0, "runs must be sorted by cluster");
      Span<size_t> rest{positions_.data() + starts_[bucket], starts_[bucket + 1] - starts_[bucket]};
      Random random(subkey(subkey(job_.key.value_or(0), client), static_cast<uint64_t>(cluster)));
      for (; run != runs.end() && run->cluster == cluster; ++run) {
        const auto count = static_cast<size_t>(run->count);
        require(count <= rest.size, "a run exceeds its cluster");
        interruptible_blocks(0, job_.key ? count : 0, [&](size_t first, size_t last) {
          random.shuffle_front(rest.slice(first, rest.size), last - first);
        });
        const auto position_at = [rest](size_t i) { return rest[i]; };
        in_batches(0, count, position_at, [=](size_t, size_t position) { stays[position] = 0; });
        if (run->target >= 0) {
          int64_t* arrivals = place(run->target, count);
          interruptible_for(0, count, [=](size_t i) { arrivals[i] = members[rest[i]]; });
        }
        rest = rest.slice(count, rest.size);
        num_cut += count;
      }
    }
    return num_cut;
  }

  const Routing<Code>& job_;
  Span<int64_t> out_;
  std::vector<size_t> bucket_of_, starts_, positions_;
  std::vector<uint8_t> stays_;
};

}  // namespace detail

template <class Code>
void route(const Routing<Code>& job, Span<int64_t> out, size_t max_threads) {
  const size_t num_clients = job.clients.count();
  require(job.codes.size == job.members.size && job.runs_by_client.count() == num_clients &&
              (job.kept_targets.size == 0 || job.kept_targets.size == num_clients),
          "the arrays of a routing disagree in length");
  const size_t workers = workers_for(job.members.size, max_threads);
  run_workers(workers, [&](size_t worker) {
    detail::Router<Code> router(job, out);
    const auto [first, last] = range_of_worker(job.clients, worker, workers);
    for (size_t client = first; client < last; ++client) router.route(client);
  });
}

}  // namespace tfs
