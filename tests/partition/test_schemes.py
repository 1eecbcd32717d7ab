"""What each scheme promises on its own."""

import numpy as np
import pytest
from scipy import stats

from torchfedshard import partition

SORTED = np.repeat(np.arange(10), 1_000)


def classes_held(shards, labels):
    return (shards.counts(labels) > 0).sum(axis=1)


def test_iid_mixes_sorted_labels():
    shards = partition.iid(SORTED, 7)
    assert (classes_held(shards, SORTED) == 10).all()
    assert np.ptp(shards.sizes) == 1
    assert shards == partition.iid(10_000, 7) == partition.iid(np.int64(10_000), 7)


@pytest.mark.parametrize(
    "scheme", [partition.iid, lambda *a, **k: partition.client_dirichlet(*a, alpha=1, **k)]
)
def test_sizes_are_weights(scheme):
    assert scheme(SORTED, 3, sizes=[1, 0, 3]).sizes.tolist() == [2_500, 0, 7_500]
    assert scheme(SORTED, 2, sizes=[1e308, 1e308]).sizes.tolist() == [5_000, 5_000]
    weights = partition.lognormal_sizes(30, sigma=1)
    assert np.abs(scheme(SORTED, 30, sizes=weights).sizes - weights * 10_000).max() < 1
    for bad in ([1], [1, -1], [0, 0], [1, np.nan], "ab"):
        with pytest.raises(ValueError, match="sizes"):
            scheme(SORTED, 2, sizes=bad)


@pytest.mark.parametrize(
    "scheme", [partition.iid, lambda *a, **k: partition.client_dirichlet(*a, alpha=50, **k)]
)
def test_a_total_makes_sizes_exact_counts(scheme):
    counts = [7, 0, 1_000, 333]
    shards = scheme(SORTED, 4, sizes=counts, total=sum(counts))
    assert shards.sizes.tolist() == counts
    used = shards.owners(10_000) >= 0
    assert used.sum() == sum(counts)
    assert used.reshape(20, 500).sum(axis=1).min() > 30  # From both ends of every class.
    assert scheme(SORTED, 4, total=100).sizes.tolist() == [25] * 4
    assert scheme(SORTED, 4, total=10_000) == scheme(SORTED, 4)
    for bad, message in ((10_001, "total=10001 exceeds"), (0, "total must be"), (3, "needs 4")):
        with pytest.raises(ValueError, match=message):
            scheme(SORTED, 4, total=bad)


@pytest.mark.parametrize("alphas", [[0.2, 1, 6], [0.3, 0.5, 0.4]])
def test_an_alpha_per_client_gives_beta_marginals(alphas):
    labels = np.repeat(np.arange(400), 2_000)
    shares = partition.dirichlet(labels, 3, alpha=alphas).counts(labels) / 2_000
    for client, alpha in zip(shares, alphas, strict=True):
        expected = stats.beta(alpha, sum(alphas) - alpha).ppf([0.25, 0.5, 0.75, 0.9])
        assert (client[:, None] <= expected + 2.5e-4).mean(axis=0) == pytest.approx(
            [0.25, 0.5, 0.75, 0.9], abs=0.08
        )


def test_an_alpha_per_class_gives_beta_binomial_counts():
    alphas, labels = np.array([0.2, 3, 1, 0.5, 0.1]), np.arange(200_000) % 5
    table = partition.client_dirichlet(labels, 2_000, alpha=alphas, total=20_000).counts(labels)
    for counts, alpha in zip(table.T, alphas, strict=True):
        expected = stats.betabinom(10, alpha, alphas.sum() - alpha).cdf(np.arange(11))
        assert np.abs((counts[:, None] <= np.arange(11)).mean(axis=0) - expected).max() < 0.04


@pytest.mark.parametrize("scheme", [partition.dirichlet, partition.client_dirichlet])
def test_a_vector_alpha_is_checked_and_may_be_extreme(scheme):
    assert scheme(SORTED, 10, alpha=[0.3] * 10) == scheme(SORTED, 10, alpha=0.3)
    for extreme in ([1e-100] * 9 + [1e100], [1e-100] * 9 + [2e-100]):
        assert scheme(SORTED, 10, alpha=extreme).sizes.sum() == 10_000
    for bad in ([1], [1] * 9 + [0], [1] * 9 + [np.nan], [[1] * 10], ["a"] * 10):
        with pytest.raises(ValueError, match="alpha"):
            scheme(SORTED, 10, alpha=bad)


@pytest.mark.parametrize("alpha", [0.05, 0.5, 0.999, 1, 3, 100])
def test_dirichlet_sizes_have_gamma_weights(alpha):
    count = 20_000
    weights = partition.dirichlet_sizes(count, alpha=alpha, seed=1)
    assert weights.sum() == pytest.approx(1)
    assert stats.kstest(weights, stats.beta(alpha, alpha * (count - 1)).cdf).pvalue > 1e-3
    assert abs(stats.spearmanr(weights[1:], weights[:-1]).statistic) < 0.03


def test_lognormal_sizes_are_lognormal():
    logs = np.log(partition.lognormal_sizes(50_000, sigma=2))
    assert stats.kstest((logs - logs.mean()) / 2, "norm").pvalue > 1e-3


@pytest.mark.parametrize("alpha", [0.3, 5])
def test_dirichlet_shares_have_beta_marginals(alpha):
    labels = np.repeat(np.arange(400), 2_000)
    shares = partition.dirichlet(labels, 3, alpha=alpha).counts(labels) / 2_000
    for client in shares:
        assert stats.kstest(client, stats.beta(alpha, 2 * alpha).cdf).statistic < 0.1


@pytest.mark.parametrize("alpha", [1e-3, 1e-6, 5e-324])
def test_tiny_alpha_is_nearly_one_hot(alpha):
    labels = np.repeat(np.arange(200), 100)
    table = partition.dirichlet(labels, 10, alpha=alpha, min_size=0).counts(labels)
    assert table.max(axis=0).mean() > 98
    assert table.sum(axis=1).min() > 500
    mixes = partition.client_dirichlet(SORTED, 200, alpha=alpha).counts(SORTED) / 50
    assert mixes.max(axis=1).mean() > 0.85  # Less than 1, because popular classes run out.


def test_huge_alpha_is_even():
    assert np.ptp(partition.dirichlet(SORTED, 10, alpha=1e300).counts(SORTED)) == 0
    assert partition.client_dirichlet(SORTED, 10, alpha=1e308).skew(SORTED) < 0.06


@pytest.mark.parametrize("alpha", [0, -1, np.inf, np.nan])
@pytest.mark.parametrize("scheme", [partition.dirichlet, partition.client_dirichlet])
def test_alpha_is_checked(scheme, alpha):
    with pytest.raises(ValueError, match="alpha"):
        scheme(SORTED, 2, alpha=alpha)


def test_min_size_moves_the_fewest_samples():
    labels = np.arange(50_000) % 10
    free = partition.dirichlet(labels, 1_000, alpha=0.01, min_size=0)
    shards = partition.dirichlet(labels, 1_000, alpha=0.01, min_size=10)
    assert shards.sizes.min() == 10
    arrivals = np.maximum(shards.counts(labels) - free.counts(labels), 0).sum()
    moved = sum(len(np.setdiff1d(now, was)) for now, was in zip(shards, free, strict=True))
    assert moved == arrivals == np.maximum(10 - free.sizes, 0).sum()
    assert classes_held(shards, labels)[free.sizes == 0].mean() < 1.1
    assert set(partition.dirichlet(labels, 1_000, alpha=0.01, min_size=50).sizes) == {50}
    with pytest.raises(ValueError, match="lower num_clients or min_size"):
        partition.dirichlet(labels, 1_000, alpha=0.01, min_size=51)


def test_rounding_favours_no_client():
    sizes = [partition.dirichlet(range(200), 10, alpha=100, seed=seed).sizes for seed in range(50)]
    assert np.abs(np.mean(sizes, axis=0) - 20).max() < 2.5


@pytest.mark.parametrize("alpha", [0.1, np.arange(1, 9) / 30])
def test_self_balancing_closes_full_clients(alpha):
    shards = partition.dirichlet(SORTED, 8, alpha=alpha, self_balancing=True, min_size=0)
    table = shards.counts(SORTED)
    was_full = np.cumsum(table, axis=1) - table >= 10_000 / 8
    assert was_full.any()
    assert not table[was_full].any()


def test_client_dirichlet_is_skewed_and_survives_empty_classes():
    skews = [
        partition.client_dirichlet(SORTED, 100, alpha=0.3, seed=s).skew(SORTED) for s in range(9)
    ]
    assert np.mean(skews) == pytest.approx(0.53, abs=0.015)
    assert partition.iid(SORTED, 100).skew(SORTED) == pytest.approx(0.12, abs=0.01)
    lopsided = [0] * 3 + [1] * 97
    assert partition.client_dirichlet(lopsided, 2, alpha=100).sizes.tolist() == [50, 50]


def test_client_dirichlet_equals_drawing_from_explicit_mixes():
    class_sizes, rng = np.array([6, 30, 24]), np.random.default_rng(0)
    labels = np.repeat(np.arange(3), class_sizes)

    def explicit():
        mixes, table = rng.dirichlet([0.5] * 3, size=4), np.zeros((4, 3))
        for client in rng.permutation(np.arange(60) % 4):
            odds = np.cumsum(mixes[client] * (table.sum(axis=0) < class_sizes))
            table[client, np.searchsorted(odds, rng.random() * odds[-1])] += 1
        return (table**2).sum()

    ours = [
        (partition.client_dirichlet(labels, 4, alpha=0.5, seed=seed).counts(labels) ** 2).sum()
        for seed in range(600)
    ]
    assert stats.ks_2samp(ours, [explicit() for _ in range(600)]).pvalue > 1e-3


def test_sorted_shards():
    shards = partition.sorted_shards(SORTED, 25, shards_per_client=4)
    assert set(shards.sizes) == {400}
    assert not (shards.counts(SORTED) % 100).any()
    assert np.ptp(partition.sorted_shards(SORTED[:-7], 30).sizes) <= 2
    with pytest.raises(ValueError, match="shards_per_client"):
        partition.sorted_shards(range(5), 3)


def test_unbalanced_shards():
    def split(exponent, fraction):
        return partition.unbalanced_shards(
            SORTED, 10, size_exponent=exponent, sorted_fraction=fraction
        )

    for exponent in (1.5, -1):
        weights = np.arange(1.0, 11) ** -exponent
        assert np.abs(split(exponent, 0.4).sizes - 400 - 6_000 * weights / weights.sum()).max() < 1
    assert split(-5_000, 0).sizes[-1] == 10_000
    assert split(1, 1) == partition.sorted_shards(SORTED, 10)
    assert split(1, 0).skew(SORTED) < 0.05 < split(1, 0.5).skew(SORTED) < split(1, 1).skew(SORTED)
    with pytest.raises(ValueError, match="sorted_fraction"):
        split(1, 0.001)


@pytest.mark.parametrize(("clients", "each"), [(5, 2), (7, 3), (300, 2), (4, 10), (10, 1), (1, 10)])
def test_pathological(clients, each):
    table = partition.pathological(SORTED, clients, classes_per_client=each).counts(SORTED)
    assert ((table > 0).sum(axis=1) == each).all()
    assert np.ptp((table > 0).sum(axis=0)) <= 1
    assert all(np.ptp(column[column > 0]) <= 1 for column in table.T)


def test_pathological_makes_every_pair_equally_often():
    table = partition.pathological(SORTED, 2_000, classes_per_client=2).counts(SORTED)
    frequencies = np.unique(table > 0, axis=0, return_counts=True)[1]
    assert len(frequencies) == 45
    assert stats.chisquare(frequencies).pvalue > 1e-3


def test_pathological_with_rare_classes_and_impossible_requests():
    labels = [0] + [1] * 50 + [2] * 50
    shards = partition.pathological(labels, 10, classes_per_client=2)
    assert (classes_held(shards, labels) == 2).all()
    for clients, each, message in (
        (2, 4, "exceeds"),
        (2, 1, "covers only"),
        (10, 3, "pairs of a client and a class"),
    ):
        with pytest.raises(ValueError, match=message):
            partition.pathological(labels, clients, classes_per_client=each)


def test_from_counts():
    table = np.random.default_rng(0).multinomial(1_000, [0.1, 0, 0.9], size=10).T
    for scaled in (table, table / 1_000, table * 7):
        assert np.array_equal(partition.from_counts(SORTED, scaled).counts(SORTED), table)
    with pytest.raises(ValueError, match=r"label 'b' \(column 1\) to no client"):
        partition.from_counts(["a", "b"], [[1, 0]])
    with pytest.raises(ValueError, match=r"shape \(1, 2\)"):
        partition.from_counts(["a", "b"], [[1, 1, 1]])


def test_by_id():
    assert partition.by_id(["b", "a"])[0].tolist() == [1]
    assert partition.by_id(["a", "b"])[0].tolist() == [0]
    ids = np.random.default_rng(0).integers(200, size=5_000) ** 2
    shards = partition.by_id(ids, 7)
    assert ((shards.counts(ids) > 0).sum(axis=0) == 1).all()
    assert shards.sizes.sum() == 5_000
    assert np.ptp(shards.sizes) <= 20
    assert all((np.diff(members) > 0).all() for members in shards)
    with pytest.raises(ValueError, match="2 distinct ids"):
        partition.by_id(["a", "b", "a"], 3)


def test_by_value():
    values = np.random.default_rng(0).normal(50, 9, size=6_000)

    def spread(strictness):
        return np.std(
            [values[c].mean() for c in partition.by_value(values, 30, strictness=strictness)]
        )

    low, middle, high = (values[members] for members in partition.by_value(values, 3))
    assert low.max() < middle.min() < middle.max() < high.min()
    assert spread(0) < 1
    assert partition.by_value(np.ones(10_000), 10).skew(SORTED) < 0.06  # Ties fall at random.
    assert spread(0.5) == pytest.approx(9 * 0.5**0.5, rel=0.05)
    assert partition.by_value([1.0] * 9, 3, strictness=0.5).sizes.tolist() == [3, 3, 3]
    for bad in ([1, np.nan], [1, None], [1, "2"]):
        with pytest.raises(ValueError, match="row 1"):
            partition.by_value(bad, 1)


def test_by_value_sorts_many_values_with_ties():
    values = np.random.default_rng(0).integers(-500, 500, size=300_000) / 4
    shards = partition.by_value(values, 1_000)
    in_turn = np.sort(values[shards.indices].reshape(1_000, -1), axis=1)
    assert np.array_equal(in_turn.ravel(), np.sort(values))
