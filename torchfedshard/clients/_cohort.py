"""Which clients take part in a round."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np
from torch import Tensor

from torchfedshard import _native
from torchfedshard._core.arguments import as_choice, as_int, as_number, as_weights
from torchfedshard._core.arrays import Array, FloatArray, IntArray
from torchfedshard._core.draws import apportion, random_order
from torchfedshard._core.labels import as_labels
from torchfedshard._core.seeds import derive_key

Chances: TypeAlias = Literal["size"] | Sequence[float] | Array | Tensor
Available: TypeAlias = Callable[[int], Sequence[bool] | Array | Tensor]


class CohortRule:
    """Checks a schedule's arguments about who takes part, and draws the cohorts."""

    def __init__(
        self,
        sizes: IntArray,
        clients_per_round: int | None,
        rate: float | None,
        chances: Chances | None,
        available: Available | None,
    ) -> None:
        if (clients_per_round is None) == (rate is None):
            raise ValueError("pass either clients_per_round or rate, to say how large a cohort is")
        if rate is not None and chances is not None:
            raise ValueError(
                "chances cannot be combined with rate, under which all clients have the same "
                "chance; pass clients_per_round instead of rate"
            )
        if available is not None and not callable(available):
            raise TypeError(
                "available must be a function from the round to a mask of the clients, not "
                f"{reprlib.repr(available)}"
            )
        self._num_clients, self._available = len(sizes), available
        self._rate = None if rate is None else as_number(rate, "rate", minimum=0, maximum=1)
        self._size = 0
        if rate is None:
            self._size = as_int(
                clients_per_round, "clients_per_round", minimum=1, maximum=len(sizes)
            )
        self._chances = None if chances is None else _as_chances(chances, sizes)
        if not sizes.any():
            raise ValueError("partition has no samples, so there is no client to schedule")
        may_join = sizes > 0 if self._chances is None else (sizes > 0) & (self._chances > 0)
        if not may_join.any():
            raise ValueError(
                "chances are 0 for every client with samples; make at least one positive"
            )
        self._candidates = np.flatnonzero(may_join)

    def draw(self, seed: int, r: int) -> IntArray:
        """Return the clients of round ``r``, ascending."""
        candidates = self._candidates
        if self._available is not None:
            candidates = candidates[self._mask(self._available, r)[candidates]]
        if self._rate is not None:
            # Every client gets a draw, so that none depends on who else is available.
            draws = _native.uniforms(self._num_clients, derive_key(seed, "cohort rate", r))
            return candidates[draws[candidates] < self._rate]
        if self._size >= len(candidates):
            return candidates.copy()
        if self._chances is None:
            drawn = random_order(len(candidates), derive_key(seed, "cohort", r), self._size)
        else:
            drawn = _in_proportion(self._chances[candidates], self._size, seed, r)
        return np.sort(candidates[drawn])

    def _mask(self, available: Available, r: int) -> Array:
        mask = as_labels(available(r), f"available({r})")
        if mask.dtype.kind != "b" or len(mask) != self._num_clients:
            raise ValueError(
                f"available({r}) gave {len(mask)} values of {mask.dtype}; it must give one bool "
                f"for each of the {self._num_clients} clients"
            )
        return mask


def _as_chances(chances: Chances, sizes: IntArray) -> FloatArray:
    if isinstance(chances, str):
        as_choice(chances, "chances", ["size"])
        chances = sizes
    return as_weights(chances, "chances", sizes.shape, "one per client")


def _in_proportion(chances: FloatArray, count: int, seed: int, r: int) -> IntArray:
    """Choose ``count`` places, each with a probability in proportion to its chance, up to 1.

    Drawing them one after another would favour the small chances.
    """
    descending = np.argsort(-chances, kind="stable")
    ranked = chances[descending] / len(chances)  # So that their sum cannot overflow.
    from_here = np.cumsum(ranked[::-1])[::-1]
    is_certain = (count - np.arange(count)) * ranked[:count] >= from_here[:count]
    num_certain = int(np.append(is_certain, False).argmin())
    rest = descending[num_certain:]
    rest = rest[random_order(len(rest), derive_key(seed, "cohort order", r))]
    picks = apportion(count - num_certain, chances[rest], derive_key(seed, "cohort chances", r))
    return np.concatenate([descending[:num_certain], rest[picks > 0]])
