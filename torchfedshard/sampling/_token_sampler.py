"""The batch sampler that fills each batch up to a budget of tokens."""

import copy
import reprlib
from array import array as int_array
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import BatchSampler, Sampler

from torchfedshard._core.arguments import as_flag, as_int
from torchfedshard._core.grouping import Encoding, encode
from torchfedshard._core.labels import Labels, RowsError, as_labels
from torchfedshard._distributed.ranks import Group
from torchfedshard.sampling._agreement import check_agreement
from torchfedshard.sampling._batches import ShardBatches
from torchfedshard.sampling._positions.position import Position
from torchfedshard.sampling._positions.state import State
from torchfedshard.sampling._positions.torchdata import TorchdataIterator
from torchfedshard.sampling._sampler import (
    DistributedShardSampler,
    changed,
    is_ours,
    without_repeats,
)
from torchfedshard.sampling._sharding import Sharding
from torchfedshard.sampling._stages.tokens.packing import MAX_TOKENS, Budget
from torchfedshard.sampling._token_batches import TokenBatches

_T = TypeVar("_T")


class TokenBatchSampler(Sampler[list[int]]):
    """Packs a sampler's epoch by length into batches of at most ``max_tokens``.

    Pass it as ``batch_sampler=``. It packs the samples of all ranks together, into nearly the
    fewest possible steps, and all ranks take equally many steps. Long and short batches come in
    random order. With ``blocks``, a batch is packed within one rank's window. Construction never
    communicates with other ranks.

    Args:
        sampler: Says which samples an epoch has. Setting the epoch of either sampler sets both.
        lengths: The length of each sample of the dataset. A length of 0 counts as 1.
        max_tokens: The most that a batch may cost on one rank, up to 2**31.
        padded: If true, a batch's cost in tokens is its longest length times its number of samples.
            If false, the cost is the sum of its lengths.

    Raises:
        ValueError: A sample that can be drawn is longer than ``max_tokens``; or the sampler has
            ``tail="pad"`` or ``num_padded``, or ``local_sizes`` without ``tail="uneven"``.

    Examples:
        >>> sampler = DistributedShardSampler(5, num_replicas=1)
        >>> tokens = TokenBatchSampler(sampler, [2, 8, 3, 7, 2], max_tokens=16)
        >>> sorted(sorted(batch) for batch in tokens)
        [[0, 2, 4], [1, 3]]
    """

    def __init__(
        self,
        sampler: DistributedShardSampler,
        lengths: Labels,
        max_tokens: int,
        *,
        padded: bool = True,
    ) -> None:
        if not is_ours(sampler):
            raise TypeError(
                "sampler must be a DistributedShardSampler that keeps its own __iter__, since the "
                f"epoch of all ranks is packed, not {type(sampler).__name__}"
            )
        self._sampler, sharding = sampler, sampler._sharding
        _refuse_conflicts(sharding)
        max_tokens = as_int(max_tokens, "max_tokens", minimum=1, maximum=MAX_TOKENS)
        keys, codes = _encoded_lengths(lengths, sharding.data.size)
        # An empty sample counts as one token, or a batch could take any number of them.
        descending = np.maximum(keys[::-1].astype(np.int64), 1)
        budget = Budget(descending, max_tokens, as_flag(padded, "padded"))
        self._batches = TokenBatches(sharding, len(keys) - 1 - codes, budget)

    @property
    def sampler(self) -> DistributedShardSampler:
        """The sampler that is packed. Its ``epoch`` is the one that the next pass reads."""
        return self._sampler

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch of the next pass, as the sampler's ``set_epoch`` does.

        Args:
            epoch: From 0, and the same on all ranks.
        """
        self._sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return self._batches.steps(Position(self._sampler.epoch)).own

    def __iter__(self) -> Iterator[list[int]]:
        return _BatchIterator(self._read(), self._sampler._tracker.note_torchdata_restore)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return a small dict of plain values, equal on all ranks that have taken equal steps.

        Args:
            consumed: How many batches of the current iterator the training loop has finished.
                Pass it when workers read ahead. By default, as many as were yielded.
        """
        point = self._sampler._tracker.reported.point_after(consumed, self._batches)
        return self._batches.saved(point.position)

    def load_state_dict(self, state: State) -> None:
        """Make the next pass give the rest of the saved epoch.

        If the number of ranks has changed, the unread samples are packed anew.

        Args:
            state: What ``state_dict`` returned, on any rank.

        Raises:
            ValueError: The state is from other settings, or cannot be split among these ranks.
        """
        self._sampler._tracker.load(self._batches.load(state))

    def check_ranks(self, group: Group = None, *, ids: Labels | None = None) -> None:
        """Do what the sampler's ``check_ranks`` does, and compare the lengths and the budget too.

        It is a collective: every rank of ``group`` must call it.

        Args:
            group: The ranks to compare; by default the sampler's ``group``, or else all.
            ids: One value per sample, such as its file name.

        Raises:
            ValueError: The ranks would not read the data as intended.
        """
        sampler = self._sampler
        group = sampler._group if group is None else group
        check_agreement(sampler._sharding, self._batches.settings, sampler.epoch, group, ids)

    def __copy__(self) -> "TokenBatchSampler":
        return changed(self, _sampler=copy.copy(self._sampler))

    def _read(self) -> Iterator[list[int]]:
        counter = np.zeros(1, dtype=np.int64)
        self._batches.sharding.check(self._sampler.epoch)
        with self._sampler._tracker.stock_pass(self._batches, counter) as start:
            for count, batch in enumerate(self._batches.read(start), start=1):
                counter[0] = count
                yield batch.tolist()


class _BatchIterator(Iterator[list[int]], TorchdataIterator):
    def __init__(self, batches: Iterator[list[int]], on_restore: Callable[[], None]) -> None:
        self._batches, self.on_restore = batches, on_restore

    def __next__(self) -> list[int]:
        return next(self._batches)


def batches_of(batch_sampler: object) -> ShardBatches | None:
    """Return the batches of ``batch_sampler``, or ``None`` unless its order is known to be ours."""
    if isinstance(batch_sampler, TokenBatchSampler):
        is_unchanged = type(batch_sampler).__iter__ is TokenBatchSampler.__iter__
        return batch_sampler._batches if is_unchanged else None
    if type(batch_sampler) is not BatchSampler or not is_ours(sampler := batch_sampler.sampler):
        return None
    return ShardBatches(sampler._sharding, batch_sampler.batch_size, batch_sampler.drop_last)


def sampler_within(batch_sampler: object) -> DistributedShardSampler | None:
    """Return the ``DistributedShardSampler`` whose indices ``batch_sampler`` batches, if any."""
    sampler = getattr(batch_sampler, "sampler", None)
    return sampler if isinstance(sampler, DistributedShardSampler) else None


def batches_without_repeats(batch_sampler: _T) -> _T:
    """Return a batch sampler for evaluation, which shares the epoch of this one."""
    batches, original = batches_of(batch_sampler), sampler_within(batch_sampler)
    if batches is None or original is None or (sampler := without_repeats(original)) is original:
        return batch_sampler
    if not isinstance(batches, TokenBatches):
        return changed(batch_sampler, sampler=sampler)
    tokens = TokenBatches(sampler._sharding, batches.codes, batches.budget)
    return changed(batch_sampler, _sampler=sampler, _batches=tokens)


def _refuse_conflicts(sharding: Sharding) -> None:
    tail = sharding.options.tail
    if tail == "pad" or sharding.options.num_padded:
        problem = "tail='pad' or num_padded: placeholders have no length; leave that out"
    elif sharding.data.is_reshuffled:
        problem = "a ReshuffledDataset: its lengths change each epoch; use batch_size"
    elif sharding.data.is_local and tail != "uneven":
        problem = (
            f"local_sizes (or a silo's dataset) and tail={tail!r}: equal steps would need the "
            "other ranks' lengths; pass tail='uneven'"
        )
    else:
        return
    raise ValueError(f"TokenBatchSampler cannot take a sampler with {problem}")


def _encoded_lengths(lengths: Labels, dataset_size: int) -> Encoding:
    if isinstance(lengths, list):
        with suppress(TypeError, OverflowError):  # `as_labels` is slower, but names a bad entry.
            lengths = np.asarray(int_array("q", lengths))
    try:
        array = as_labels(lengths, "lengths")
    except RowsError:
        raise ValueError(
            "lengths has several values for a sample, such as its tokens; pass their lengths, as "
            "in [len(tokens) for tokens in column]"
        ) from None
    if len(array) != dataset_size:
        raise ValueError(
            f"lengths has {len(array)} entries, but the dataset has {dataset_size} samples; pass "
            "one length for each sample of the dataset"
        )
    if array.dtype.kind not in "iu":
        raise TypeError(f"lengths must be integers, not {reprlib.repr(lengths)}")
    keys, _ = encoding = encode(array)
    if (keys < 0).any():
        raise ValueError(f"lengths[{array.argmin()}] is {keys[0]}; it must be at least 0")
    return encoding
