"""Turns fractions into whole moves, and offers to the pool.

A sender's part needs only its own clusters x receivers rows, so a silo can work it out alone.
Senders are tied by two numbers each: see ``even_totals``.
"""

from dataclasses import dataclass

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arguments import as_choice, as_weights
from torchfedshard._core.arrays import Array, FloatArray, IntArray, first_true
from torchfedshard._core.seeds import derive_key

ROW_SUM_TOLERANCE = 1e-6

_SAMPLE = 2**30
"""Exact amounts are integers in this unit, so that their sums are the same on every platform."""
_ROUND_UP = 2**29 + 1_234_567
"""About half a sample, but no round number, which the error of a float could tip either way."""


def as_rounding(rounding: object) -> str:
    return as_choice(rounding, "rounding", ("floor", "even"))


@dataclass(frozen=True, eq=False)
class SenderRows:
    """One client's part of a transition. Column ``sender`` sizes its offers to the pool."""

    sender: int
    fractions: FloatArray
    """Clusters x receivers."""
    held: IntArray

    @classmethod
    def of(cls, sender: int, fractions: object, held: IntArray, num_clients: int) -> "SenderRows":
        name = f"transition[{sender}]"
        meaning = "clusters x receivers; pass keys= if a cluster has no sample"
        fractions = as_weights(fractions, name, (len(held), num_clients), meaning)
        if (k := first_true(fractions.sum(axis=1) > 1 + ROW_SUM_TOLERANCE)) is not None:
            raise ValueError(
                f"{name}[{k}] sums to {fractions[k].sum()}: client {sender} cannot give away "
                f"more than all of its cluster {k}; scale the row to a sum of at most 1"
            )
        return cls(sender, fractions, held)

    def asked(self) -> IntArray:
        """Return the exact amounts to send and to offer, for ``even_totals``."""
        return np.array([part.sum() for part in self._amounts(_SAMPLE, np.rint)])

    def rounded_down(self) -> tuple[IntArray, IntArray]:
        """Return the moves, and the offers as rows of (sender, sender, cluster, count)."""
        return self._as_rows(*self._amounts(1, np.floor))

    def rounded_to(
        self, totals: IntArray, movable: IntArray | None = None
    ) -> tuple[IntArray, IntArray]:
        """Like ``rounded_down``, to meet this sender's row of ``even_totals``.

        Where the exact amounts fit into the ``movable`` samples, the rounded ones do too.
        """
        sent, offered = self._amounts(_SAMPLE, np.rint)
        leaving, room = sent.sum(axis=1), self.held
        if movable is not None:
            fits = leaving + offered <= movable * _SAMPLE + sent.shape[1]  # Each was rounded.
            room = np.where(fits, movable, room)
            offered = np.minimum(offered, room * _SAMPLE)
        keys = [derive_key(0, "even rounding", self.sender, step) for step in range(4)]

        # A tight cluster lacks the samples to round up both what leaves and what is offered. With
        # no more than their part of the offers, enough of them can still round up what leaves.
        is_tight = -(-leaving // _SAMPLE) - (-offered // _SAMPLE) > room
        tight, loose = offered * is_tight, offered * ~is_tight
        most_loose = (-(-loose // _SAMPLE)).sum()
        tight_total = np.clip(
            (tight.sum() + _ROUND_UP) // _SAMPLE,
            totals[1] - most_loose,
            totals[1] - (loose // _SAMPLE).sum(),
        )
        offers = _rounded(tight, tight_total, keys[0])
        offers += _rounded(loose, totals[1] - tight_total, keys[1])
        leaving = np.minimum(leaving, (room - offers) * _SAMPLE)
        by_cluster = _rounded(leaving, totals[0], keys[2])
        return self._as_rows(_rounded(sent, by_cluster, keys[3]), offers)

    def _amounts(self, unit: int, rounding: np.ufunc) -> tuple[IntArray, IntArray]:
        """Return what is sent and offered. In a row just over 1, the last are cut short."""
        held = self.held * unit
        amounts = rounding(self.fractions * held[:, None]).astype(np.int64)
        offered = amounts[:, self.sender].copy()
        amounts[:, self.sender] = 0
        ends = np.minimum(np.cumsum(amounts, axis=1), held[:, None])
        return np.diff(ends, axis=1, prepend=0), np.minimum(offered, held - ends[:, -1])

    def _as_rows(self, sent: IntArray, offered: IntArray) -> tuple[IntArray, IntArray]:
        receiver, cluster = np.nonzero(sent.T)
        moves = [np.full_like(cluster, self.sender), receiver, cluster, sent[cluster, receiver]]
        cluster = np.flatnonzero(offered)
        client = np.full_like(cluster, self.sender)
        return np.column_stack(moves), np.column_stack([client, client, cluster, offered[cluster]])


def even_totals(asked: IntArray) -> IntArray:
    """Return how many samples each client sends and offers, from the ``asked()`` of all in turn.

    Each is within one sample of what was asked, and so are their sums.
    """
    return np.diff((np.cumsum(asked, axis=0) + _ROUND_UP) // _SAMPLE, axis=0, prepend=0)


def _rounded(amounts: IntArray, totals: object, key: int) -> IntArray:
    """Round amounts up or down so that each row has its total, or as near as that allows.

    An amount's chance of going up is about its fractional part (Pareto sampling, Rosén 1997).
    """
    counts, parts = np.divmod(amounts, _SAMPLE)
    draws = _native.uniforms(amounts.size, key).reshape(amounts.shape)
    odds: Array = np.where(parts > 0, parts / (_SAMPLE - parts) * (1 - draws) / draws, -1)
    places = np.argsort(np.argsort(-odds, kind="stable"))
    num_up = np.expand_dims(totals - counts.sum(axis=-1), -1)
    rounded: IntArray = counts + ((places < num_up) & (parts > 0))
    return rounded
