"""``samples_per_turn``: each turn of a client goes on where its previous turn stopped."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from torchfedshard import _native
from torchfedshard._core.arrays import IntArray
from torchfedshard._core.seeds import derive_key


class Rotation:
    """Puts each client's samples in one random order, and goes round it from turn to turn.

    The place in that order follows from the number of turns that the client has had, not from the
    round. Otherwise a client that takes part in every second round might never see half of its
    samples.
    """

    def __init__(self, samples_per_turn: int, seed: int) -> None:
        self.samples_per_turn, self._seed = samples_per_turn, seed
        self._num_rounds = 0
        self._num_turns: Counter[int] = Counter()
        """How many turns each client has had in the first ``_num_rounds`` rounds."""

    def move_to(self, r: int, cohort: IntArray, cohort_of: Callable[[int], IntArray]) -> None:
        """Count the turns up to round ``r``, which has ``cohort``.

        Only a jump, such as that of a resumed job, needs ``cohort_of`` for earlier rounds.
        """
        if r == self._num_rounds - 1:
            return
        if r < self._num_rounds:
            self._num_rounds, self._num_turns = 0, Counter()
        while self._num_rounds <= r:
            clients = cohort if self._num_rounds == r else cohort_of(self._num_rounds)
            self._num_turns.update(clients.tolist())
            self._num_rounds += 1

    def samples(self, client: int, members: IntArray) -> IntArray:
        """Return the samples of the client's turn in the round that was last moved to."""
        first = (self._num_turns[client] - 1) * self.samples_per_turn % len(members)
        places = (first + np.arange(self.samples_per_turn, dtype=np.int64)) % len(members)
        order = _native.Permutation(len(members), derive_key(self._seed, "client rotation", client))
        return members[order.apply(places)]
