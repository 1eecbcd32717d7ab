#include "shares.h"

#include <numeric>

#include "dealing.h"
#include "parallel.h"
#include "random.h"

namespace tfs {
namespace {

// Gamma(d + 1/3) divided by d, for d >= 2/3 and c = 1 / sqrt(9d) (Marsaglia and Tsang 2000).
double scaled_gamma(Random& random, double d, double c) {
  for (;;) {
    const double x = random.normal();
    const double root = 1 + c * x;
    if (root <= 0) continue;
    const double cube = root * root * root, square = x * x, u = random.uniform();
    if (u < 1 - 0.0331 * square * square) return cube;
    if (std::log(u) < square / 2 + d * (1 - cube + std::log(cube))) return cube;
  }
}

// Like dirichlet_weights, where weight i has the concentration alphas[clients[i]].
void unequal_dirichlet_weights(Span<const double> alphas, const std::vector<int64_t>& clients,
                               uint64_t key, Span<double> weights) {
  // The logarithm of Gamma(alpha + 1) * U^(1 / alpha), which is Gamma(alpha).
  double largest = -HUGE_VAL;
  interruptible_for(0, weights.size, [&](size_t i) {
    const double alpha = alphas[static_cast<size_t>(clients[i])], d = alpha + 2.0 / 3;
    Random random(subkey(key, i));
    const double power = std::log(random.uniform()) / alpha;
    weights[i] = power + std::log(d * scaled_gamma(random, d, 1 / (3 * std::sqrt(d))));
    largest = std::max(largest, weights[i]);
  });
  interruptible_for(0, weights.size, [&](size_t i) {
    weights[i] = weights[i] - largest < -500 ? 0 : std::exp(weights[i] - largest);
  });
}

// The scratch arrays for rounding one set of weights after another.
class Rounder {
 public:
  void apportion(int64_t total, Span<const double> weights, uint64_t key, Span<int64_t> counts) {
    double sum = 0;
    for (const double weight : weights) {
      require(weight >= 0, "weights must not be negative");
      sum += weight;
    }
    const auto scale = static_cast<double>(total);
    require(total >= 0 && scale <= 0x1p53 && sum > 0 && std::isfinite(sum * scale),
            "cannot split this total by these weights");

    int64_t left = total;
    interruptible_resize(remainders_, weights.size);
    interruptible_for(0, weights.size, [&](size_t i) {
      const double share = weights[i] * scale / sum;
      counts[i] = std::min(left, static_cast<int64_t>(share));
      left -= counts[i];
      remainders_[i] = {share - static_cast<double>(counts[i]), i};
    });

    // Systematic sampling of the remainders, in random order so that neighbours are unrelated.
    Random random(key);
    interruptible_shuffle(random, Span<Remainder>{remainders_.data(), remainders_.size()});
    double level = random.uniform();
    int64_t given = 0;
    interruptible_for(0, remainders_.size(), [&](size_t i) {
      const Remainder& remainder = remainders_[i];
      level += remainder.fraction;
      const int64_t due = std::min(left, static_cast<int64_t>(level));
      counts[remainder.owner] += due - given;
      given = due;
    });
    // Only floating-point error can leave one over.
    if (given < left) {
      const auto largest = std::max_element(weights.begin(), weights.end()) - weights.begin();
      counts[static_cast<size_t>(largest)] += left - given;
    }
  }

 private:
  struct Remainder {
    double fraction;
    size_t owner;
  };
  std::vector<Remainder> remainders_;
};

}  // namespace

void check_alphas(Span<const double> alphas, size_t count) {
  require(alphas.size > 0 && (alphas.size == 1 || alphas.size == count), "wrong number of alphas");
  for (const double alpha : alphas) {
    require(alphas.size == 1 ? alpha > 0 : alpha >= 1e-100 && alpha <= 1e100,
            "an alpha is out of range");
  }
}

void dirichlet_weights(double alpha, uint64_t key, Span<double> weights) {
  require(alpha > 0 && std::isfinite(alpha), "alpha must be positive and finite");
  interruptible_for(0, weights.size, [=](size_t i) { weights[i] = 1; });
  if (alpha < 1) {
    // Gamma(alpha) is Gamma(alpha + 1) * U^(1 / alpha). Relative to the largest U, the powers
    // cannot all underflow.
    Random random(key);
    double largest = 0;
    interruptible_for(0, weights.size, [&](size_t i) {
      largest = std::max(largest, weights[i] = random.uniform());
    });
    interruptible_for(0, weights.size,
                      [=](size_t i) { weights[i] = std::log(weights[i] / largest); });
    interruptible_for(0, weights.size, [=](size_t i) {
      const double exponent = weights[i] / alpha;
      weights[i] = exponent < -500 ? 0 : std::exp(exponent);
    });
  }
  const double d = (alpha < 1 ? alpha + 1 : alpha) - 1.0 / 3, c = 1 / (3 * std::sqrt(d));
  interruptible_for(0, weights.size, [=](size_t i) {
    if (weights[i] == 0) return;
    // A stream for each weight: a last-bit difference in log() cannot reach the others.
    Random random(subkey(key, i));
    weights[i] *= scaled_gamma(random, d, c);
  });
}

void apportion(int64_t total, Span<const double> weights, uint64_t key, Span<int64_t> counts) {
  Rounder().apportion(total, weights, key, counts);
}

void dirichlet_owners(const Groups& classes, size_t num_clients, Span<const double> alphas,
                      bool self_balancing, uint64_t key, Span<int64_t> owners, size_t max_threads) {
  require(num_clients > 0, "there must be a client");
  check_alphas(alphas, num_clients);
  const size_t even_share = (owners.size + num_clients - 1) / num_clients;
  // A draw costs as much as some sixteen plain items. Balancing makes classes depend on each other.
  const size_t workers =
      self_balancing ? 1 : workers_for(16 * classes.count() * num_clients, max_threads);
  run_workers(workers, [&](size_t worker) {
    std::vector<int64_t> open(num_clients), counts(num_clients);
    std::iota(open.begin(), open.end(), int64_t{0});
    std::vector<size_t> held(num_clients);
    std::vector<double> weights(num_clients);
    Rounder rounder;
    const auto [first, last] = range_of_worker(classes.count(), worker, workers);
    for (size_t k = first; k < last; ++k) {
      if (classes.size(k) == 0) continue;
      const Span<double> shares{weights.data(), open.size()};
      if (alphas.size == 1) {
        dirichlet_weights(alphas[0], subkey(key, 2 * k), shares);
      } else {
        unequal_dirichlet_weights(alphas, open, subkey(key, 2 * k), shares);
      }
      rounder.apportion(static_cast<int64_t>(classes.size(k)), {weights.data(), open.size()},
                        subkey(key, 2 * k + 1), {counts.data(), open.size()});
      int64_t* next = classes.of(owners, k).data;
      for (size_t i = 0; i < open.size(); ++i) next = std::fill_n(next, counts[i], open[i]);
      if (!self_balancing) continue;
      size_t still_open = 0;
      for (size_t i = 0; i < open.size(); ++i) {
        size_t& size = held[static_cast<size_t>(open[i])];
        size += static_cast<size_t>(counts[i]);
        if (size < even_share) open[still_open++] = open[i];
      }
      open.resize(still_open);
    }
  });
}

}  // namespace tfs
