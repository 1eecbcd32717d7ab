"""Picks the samples that best stand for a set: those nearest the centres of a k-means.

SciPy does the clustering. Unlike scikit-learn it uses no OpenMP, so it is safe in a forked worker,
and its result does not depend on the number of threads.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.cluster.hierarchy import leaves_list, ward
from scipy.cluster.vq import kmeans, vq
from scipy.spatial.distance import pdist

from torchfedshard import _native
from torchfedshard._core.arrays import Array, FloatArray, IntArray
from torchfedshard._core.draws import apportion, random_order
from torchfedshard._core.seeds import derive_key

_MAX_DIMENSIONS = 32
"""Longer rows are reduced to their principal components."""
_MAX_CENTRES = 64
"""More medoids come from clustering each group again, so that time is not samples x medoids."""
_BLOCK_ROWS = 1024
"""How many rows are read at once: to project them, to fit the components, or to pick a medoid."""
_PART_ROWS = 65_536
"""The most points in one call, so that Ctrl-C never waits long. k-means is fitted to as many."""
_TOLERANCE = 1e-3
"""k-means stops when a step lowers the mean distance by less than this part of the spread."""


def medoids(features: Array, samples: IntArray, count: int, key: int) -> IntArray:
    """Return ``count`` distinct positions in ``samples``. Neighbours in the result are alike."""
    return _medoids(features, samples, _points(features, samples, key), count, key)


def _points(features: Array, samples: IntArray, key: int) -> Array:
    axes = None
    if features[0].size > _MAX_DIMENSIONS:
        some = samples[random_order(len(samples), key, min(len(samples), _BLOCK_ROWS))]
        axes = _principal_axes(_standardized(_rows(features, some)))
    points = np.empty((len(samples), features[0].size if axes is None else axes.shape[1]))
    for block in _slices(samples, _BLOCK_ROWS):
        rows = _rows(features, samples[block])
        points[block] = rows if axes is None else rows @ axes
    # Rounding drops the last bits of the products, which vary from one BLAS to another.
    return _standardized(points, np.float32)


def _slices(rows: Array, size: int = _PART_ROWS) -> list[slice]:
    return [slice(start, start + size) for start in range(0, len(rows), size)]


def _rows(features: Array, samples: IntArray) -> FloatArray:
    rows = features[samples].reshape(len(samples), -1)
    is_finite = np.isfinite(rows).all(axis=1)
    if not is_finite.all():
        raise ValueError(
            f"features[{samples[is_finite.argmin()]}] is not finite; replace its NaN or infinity"
        )
    return rows.astype(np.float64)


def _standardized(points: Array, dtype: DTypeLike | None = None) -> Array:
    """Centre the points, and scale them so that no squared distance overflows or vanishes."""
    mean, result = _mean(points), np.empty_like(points, dtype)
    scale = max(np.abs(points[part] - mean).max() for part in _slices(points)) or 1
    for part in _slices(points):
        result[part] = (points[part] - mean) / scale
    return result


def _mean(points: Array) -> Array:
    mean: Array = np.sum([points[part].sum(axis=0) for part in _slices(points)], 0) / len(points)
    return mean


def _principal_axes(rows: FloatArray) -> Array:
    """Approach them by two steps of subspace iteration, which is near enough for clustering."""
    axes: Array = rows[:_MAX_DIMENSIONS].T
    for _ in range(2):
        axes = np.linalg.qr(rows.T @ (rows @ axes))[0]
    return axes


def _medoids(features: Array, samples: IntArray, points: Array, count: int, key: int) -> IntArray:
    if count == len(points):
        return np.arange(count)
    if count == 1:
        return np.array([_most_central(features, samples, points)])
    num_centres = count if count <= _MAX_CENTRES else min(round(count**0.5), _MAX_CENTRES)
    groups = _groups(_standardized(points), num_centres, key)
    largest = max(range(len(groups)), key=lambda number: len(groups[number]))
    if len(groups) < count and len(groups[largest]) > 0.9 * len(points):
        # Equal or equidistant points do not split, and the recursion would not end.
        groups[largest : largest + 1] = np.array_split(groups[largest], 2)
    spare = np.array([len(group) - 1.0 for group in groups])
    counts = 1 + apportion(count - len(groups), spare, key)
    chosen = []
    for number, (group, share) in enumerate(zip(groups, counts.tolist(), strict=True)):
        group_key = derive_key(key, "group", number)
        chosen.append(group[_medoids(features, samples[group], points[group], share, group_key)])
    return np.concatenate(chosen)


def _most_central(features: Array, samples: IntArray, points: Array) -> int:
    """Compare whole rows: a sample can be central in its components and odd in all the rest."""
    mean, near = _mean(points), np.empty(0, dtype=np.int64)
    for part in _slices(points):
        near = np.append(near, np.arange(*part.indices(len(points))))
        near = near[np.argsort(_squared_distances(points[near], mean), kind="stable")[:_BLOCK_ROWS]]
    offsets = _standardized(_rows(features, samples[near]))
    return int(near[_squared_distances(offsets, 0).argmin()])


def _groups(points: Array, num_centres: int, key: int) -> list[IntArray]:
    """Return the members of at most ``num_centres`` clusters, with like ones side by side."""
    centres = _centres(points, num_centres, key)
    nearest = np.concatenate([vq(points[part], centres)[0] for part in _slices(points)])
    used = np.unique(nearest)
    if len(used) > 2:
        used = used[leaves_list(ward(pdist(centres[used])))]
    return [np.flatnonzero(nearest == centre) for centre in used]


def _centres(points: Array, num_centres: int, key: int) -> Any:
    if len(points) > _PART_ROWS:
        points = points[random_order(len(points), key, _PART_ROWS)]
    starts, distances = [], np.ones(len(points))
    for draw in _native.uniforms(num_centres, key):  # k-means++
        ends = np.cumsum(distances, dtype=np.float64)
        starts.append(points[np.searchsorted(ends, draw * ends[-1])])
        latest = _squared_distances(points, starts[-1])
        distances = np.minimum(distances, latest) if len(starts) > 1 else latest
    spread = float(_squared_distances(points, 0).mean()) ** 0.5
    return kmeans(points, np.array(starts), thresh=_TOLERANCE * spread, check_finite=False)[0]


def _squared_distances(points: Array, point: object) -> Any:
    offsets = points - point
    return np.einsum("ij,ij->i", offsets, offsets)
