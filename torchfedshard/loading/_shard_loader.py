"""The loader that saves and loads its position."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from torchfedshard._core.arguments import as_int, check_version
from torchfedshard.loading._loader import Loader
from torchfedshard.sampling._batches import ShardBatches
from torchfedshard.sampling._frameworks import states_resumed_by_lightning
from torchfedshard.sampling._positions.passes import Pass, Passes, Point

_VERSION = 2


class ShardLoader(Loader):
    """A ``DataLoader`` over this rank's share of ``dataset`` that can save and load its position.

    Each pass reads a new epoch, until ``set_epoch`` is called. A pass of one batch out of several,
    such as ``next(iter(loader))``, is a look, which the next pass undoes; looks in a row count.

    The global generators of torch, NumPy and ``random`` are seeded for each batch and then put
    back. So ranks draw differently, workers make no difference, and a resumed run draws as an
    unbroken one. Off the main thread they are left alone, as are a dataset's own generators.

    Building it never communicates with other ranks. Without workers, it gathers several batches of
    an ``ArrayDataset`` at once, so change the arrays only between epochs. It fuses torchvision's
    usual steps on images in memory into one call, which needs no workers. ``repr`` names the path.

    Args:
        dataset: Any map-style dataset.
        batch_size: Samples in a batch, on this rank.
        train: Shuffle, and give all ranks equally many steps. If false, the ranks together yield
            every sample once, in order, and their steps may differ.
        sampler: Takes the place of the sampler that ``train`` picks.
        batch_sampler: Takes the place of ``sampler`` and ``batch_size``.
        columns: The keys of a dict sample, or the positions in a tuple sample, to keep.
        dtype: The type for all floating columns, or a dict from column to type.
        drop_last: Leave out a last batch that is short.
        seed: Seeds the default sampler, which otherwise has seed 0, and the random draws, which
            otherwise follow from one draw of ``generator`` or torch's when the loader is built.
        group: The process group or one-dimensional ``DeviceMesh`` whose ranks share the dataset.
        device: Where batches arrive. Copies to a GPU overlap the training step.
        **loader_options: For ``DataLoader``: ``num_workers``, ``pin_memory``, ``collate_fn`` and
            so on. ``shuffle`` overrides what ``train`` implies.

    Raises:
        ValueError: Training would have no batches on this rank, the sampler was built for another
            dataset, or two arguments conflict.

    Examples:
        >>> loader = ShardLoader(range(6), 2, shuffle=False)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = ShardLoader(range(6), 2, shuffle=False)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
    """

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Return the point after the last batch that the loop received, as a dict of plain values.

        It is equal on ranks that have taken equally many steps, whatever their workers have read
        ahead. Under ``tail="uneven"``, each rank saves its own.

        Args:
            consumed: How many batches of the current iterator the loop has finished. Pass it if a
                wrapper fetches ahead of the loop.

        Raises:
            ValueError: The sampler is not ours, or ``in_order`` is false.
        """
        batches = self._resumable()
        position, passes = self._cursor.point_after(consumed, batches)
        owner = self._sampler.rank if self._runs_ahead else None
        point = {"sampler": batches.saved(position), "only_for_rank": owner, "passes": passes}
        # One value, because torch.distributed.checkpoint may take each from another rank.
        return {"version": _VERSION, "point": json.dumps(point, sort_keys=True)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved point, with any number of workers and, where it is exact, of ranks.

        ``loader.sampler.epoch`` is then the epoch to go on with, and an open iterator goes on from
        there too. A later epoch from ``set_epoch`` wins over the state. An earlier one gets the
        saved epoch, and the numbers that follow it get the next ones.

        Args:
            state: What ``state_dict`` returned, or the sampler's.

        Raises:
            ValueError: The state is from other settings, or cannot be split among these ranks.
        """
        batches, (saved, owner, passes) = self._resumable(), _read_state(state)
        rank, world_size, _ = batches.sharding.ranks
        if owner is not None and (owner, saved.get("num_replicas")) != (rank, world_size):
            raise ValueError(
                f"state is that of rank {owner}, which ran out before the others under "
                f"tail='uneven', so it does not fit rank {rank} of {world_size}; let each rank "
                "save and load its own, or load that of the longest rank"
            )
        position = batches.loaded(saved, self._cursor.least_epoch)
        _refuse_lightning_alone()
        self._cursor.load(Point(position, passes or Passes(position.epoch)))
        self._cursor.cursors.note_move(self._cursor)
        self._runs_ahead = owner is not None

    def _begin(self, endless: bool) -> Pass:
        _refuse_lightning_alone()  # It loads no state where it takes the epoch for finished.
        return super()._begin(endless)

    def _resumable(self) -> ShardBatches:
        if not isinstance(self._batches, ShardBatches):
            raise ValueError(
                "ShardLoader can save and load its position only in a DistributedShardSampler's "
                "order; pass one as sampler, or use make_loader, which has no state"
            )
        if not self.in_order:
            raise ValueError(
                "with in_order=False the batches received are not the first of the epoch, so no "
                "position describes them; leave in_order out"
            )
        return self._batches


def _refuse_lightning_alone() -> None:
    for state in states_resumed_by_lightning():
        if "point" in state and _read_state(state)[0].get("position"):
            raise ValueError(
                "Lightning is resuming a ShardLoader in mid-epoch, and would skip or repeat "
                "samples; add torchfedshard.integrations.lightning.ShardCallback to its callbacks"
            )


def _read_state(state: Any) -> tuple[Mapping[str, Any], int | None, Passes | None]:
    """Return the sampler's state, the only rank that may load it, and the count of passes."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not {reprlib.repr(state)}")
    if "position" in state:
        return state, None, None
    version = check_version(state.get("version", _VERSION), _VERSION, "state")
    if state.keys() != {"version", "point"}:
        raise ValueError(
            f"state has the keys {reprlib.repr(list(state))}, not 'version' and 'point'; pass what "
            "ShardLoader.state_dict() gave"
        )
    try:
        point = json.loads(state["point"])
        passes = None
        if version > 1:
            passes = Passes(*(as_int(count, "passes") for count in point["passes"]))
        return dict(point["sampler"]), point["only_for_rank"], passes
    except (TypeError, ValueError, KeyError):
        raise ValueError(f"state is damaged: its point is {reprlib.repr(state['point'])}") from None
