// Random shares, and their rounding to whole samples. Frozen: they define the partitions.
#pragma once

#include <vector>

#include "span.h"

namespace tfs {

// Requires one alpha for all, or `count` of them in a range where no sum or quotient overflows.
void check_alphas(Span<const double> alphas, size_t count);

// Weights in proportion to a draw from Dir(alpha, ..., alpha). One is positive however small alpha.
void dirichlet_weights(double alpha, uint64_t key, Span<double> weights);

// Splits `total` in proportion to `weights`. Each count is its exact share rounded up or down, and
// equals that share on average.
void apportion(int64_t total, Span<const double> weights, uint64_t key, Span<int64_t> counts);

// For each class, draws shares over the clients and fills the class's part of `owners` with their
// numbers. With `self_balancing`, clients that hold an even share of all samples get no more.
void dirichlet_owners(const Groups& classes, size_t num_clients, Span<const double> alphas,
                      bool self_balancing, uint64_t key, Span<int64_t> owners, size_t max_threads);

}  // namespace tfs
