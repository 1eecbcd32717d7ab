"""Where a ``ShardLoader`` stands in its sampler's epochs, and its state."""

import json
import reprlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler

from torchfedshard._core.arguments import as_int
from torchfedshard._core.arrays import IntArray
from torchfedshard.sampling._batching import FixedBatches
from torchfedshard.sampling._callers import callers_in
from torchfedshard.sampling._sampler import (
    DistributedShardSampler,
    is_ours,
    sharding_of,
    tracker_of,
)
from torchfedshard.sampling._token_batching import TokenBatches
from torchfedshard.sampling._token_sampler import TokenBatchSampler, batches_of
from torchfedshard.sampling._tracker import LoaderPass

_FORMAT_VERSION = 1
_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")


class Cursor:
    """Begins and ends a loader's passes, and saves the point after the last batch received."""

    def __init__(
        self,
        sampler: DistributedShardSampler,
        batches: FixedBatches | TokenBatches,
        keeper: DistributedShardSampler | TokenBatchSampler,
    ) -> None:
        """``keeper`` saves and loads a position in ``batches``."""
        self._sampler, self._sharding = sampler, sharding_of(sampler)
        self._batches, self._keeper = batches, keeper
        self.tracker = tracker_of(sampler)
        self._latest: LoaderPass | None = None
        self._chosen_epoch: int | None = None
        self._restarted_count: int | None = None
        self._runs_ahead = False

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)
        self._chosen_epoch = self.tracker.requested_epoch

    def skip_ended_epoch(self) -> None:
        if (latest := self.tracker.loader_pass) is not None and latest.ended:
            self.set_epoch(latest.start.epoch + 1)

    def begin(self, *, endless: bool) -> LoaderPass:
        self._settle_epoch()
        self._sharding.prepare(self.tracker.next_point().epoch)
        self._latest = self.tracker.begin_loader_pass(self._batches.point_after)
        # Without a pause between epochs, a short rank can be any number of them ahead.
        self._runs_ahead = endless and self._is_short(self._latest)
        return self._latest

    def end(self, this_pass: LoaderPass) -> None:
        self.tracker.end_loader_pass(this_pass)
        self._runs_ahead |= self._is_short(this_pass)

    def batches(self, this_pass: LoaderPass, skipped: int) -> Iterator[IntArray]:
        batches = islice(self._batches.read(this_pass.start), skipped, None)
        if self._sharding.is_reshuffled:
            return self._sharding.while_in_epoch(batches, this_pass.start.epoch)
        return batches

    def state_dict(self) -> dict[str, Any]:
        # One value, because torch.distributed.checkpoint may take each from another rank.
        owner = self._sampler.rank if self._runs_ahead else None
        point = {"sampler": self._keeper.state_dict(), "only_for_rank": owner}
        return {"version": _FORMAT_VERSION, "point": json.dumps(point, sort_keys=True)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        is_samplers = isinstance(state, Mapping) and "position" in state
        saved, owner = (state, None) if is_samplers else _read_state(state)
        ranks = self._sharding.ranks
        if owner is not None and (owner, saved.get("num_replicas")) != ranks[:2]:
            raise ValueError(
                f"state is that of rank {owner}, which ran out before the others under "
                f"tail='uneven', so it does not fit rank {ranks.rank} of {ranks.world_size}; let "
                "each rank save and load its own, or load that of the longest rank"
            )
        self._keeper.load_state_dict(saved)
        self._latest, self._restarted_count, self._runs_ahead = None, None, owner is not None

    def _is_short(self, this_pass: LoaderPass) -> bool:
        own, longest = self._batches.steps(this_pass.start)
        return own < longest

    def _settle_epoch(self) -> None:
        """Decide the epoch where a framework has set one on the sampler, as Fabric does.

        An epoch set on the loader wins. And a count of passes that has restarted with the job goes
        on from the loaded epoch, rather than read the first epochs again.
        """
        tracker, latest = self.tracker, self._latest
        chosen, count, previous = self._chosen_epoch, tracker.requested_epoch, self._restarted_count
        self._chosen_epoch = self._restarted_count = None
        if chosen is not None:
            tracker.set_epoch(chosen)
        elif count is not None:
            was_read = latest is not None and (latest.ended or latest.steps > 1)
            if latest is not None and was_read and previous == count - 1:
                tracker.set_epoch(latest.start.epoch + 1)
                self._restarted_count = count
            elif latest is not None and not was_read and count == 1 and callers_in(*_FABRIC):
                tracker.set_epoch(latest.start.epoch)  # Fabric has counted a peek as an epoch.
                self._restarted_count = count
            elif tracker.loaded is not None and count < max(tracker.loaded.epoch, 1):
                tracker.unset_epoch()
                self._restarted_count = count


def cursor_for(batch_sampler: Any) -> Cursor | None:
    """Return ``None`` unless the batches are ours. A subclass may yield other indices."""
    sampler: Any = getattr(batch_sampler, "sampler", None)
    if getattr(type(batch_sampler), "__iter__", None) is TokenBatchSampler.__iter__:
        return Cursor(sampler, batches_of(batch_sampler), batch_sampler)
    if type(batch_sampler) is not BatchSampler or not is_ours(sampler):
        return None
    batches = FixedBatches(sharding_of(sampler), batch_sampler.batch_size, batch_sampler.drop_last)
    return Cursor(sampler, batches, sampler)


def _read_state(state: Any) -> tuple[Mapping[str, Any], int | None]:
    """Return the sampler's state, and the only rank that may load it, if there is one."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not {reprlib.repr(state)}")
    if as_int(state.get("version", 1), "state['version']", minimum=1) > _FORMAT_VERSION:
        raise ValueError(
            f"state has format version {state['version']}, newer than this release's "
            f"{_FORMAT_VERSION}; upgrade torchfedshard"
        )
    if state.keys() != {"version", "point"}:
        raise ValueError(
            f"state has the keys {reprlib.repr(list(state))}, not 'version' and 'point'; pass what "
            "ShardLoader.state_dict() gave"
        )
    try:
        point = json.loads(state["point"])
        return dict(point["sampler"]), point["only_for_rank"]
    except (TypeError, ValueError, KeyError):
        raise ValueError(f"state is damaged: its point is {reprlib.repr(state['point'])}") from None
