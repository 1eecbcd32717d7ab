"""The loader that saves and loads its position."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchfedshard._core.arguments import as_int, check_version
from torchfedshard._core.seeds import as_seed
from torchfedshard.loading._loader import Loader
from torchfedshard.sampling._batches import ShardBatches
from torchfedshard.sampling._misuse_guards import states_resumed_by_lightning
from torchfedshard.sampling._positions.passes import Pass
from torchfedshard.sampling._positions.rules import PassCount, Point
from torchfedshard.sampling._positions.state import State

_VERSION = 3


class _Saved(NamedTuple):
    """The fields of a state's ``point``. Version 1 has no ``passes``, and 2 has no ``seed``."""

    sampler: State
    only_for_rank: int | None = None
    passes: PassCount | None = None
    seed: int | None = None


class ShardLoader(Loader):
    """A ``DataLoader`` over this rank's share of ``dataset`` that can save and load its position.

    It takes ``DataLoader``'s arguments, in their order. Each pass reads a new epoch, until
    ``set_epoch`` is called. Peeking with ``next(iter(loader))`` does not use up an epoch: the next
    loop starts at the same batch.

    The loader seeds the global generators of torch, NumPy and ``random`` for each batch, and
    restores them afterwards. So each rank gets different random draws, the number of workers makes
    no difference, and a resumed run draws what an unbroken run would. If you iterate outside the
    main thread, those generators are left alone. The transforms of Albumentations and MONAI are
    seeded for each batch too.

    Building a loader never communicates with other ranks. Without workers, the loader gathers
    several batches of an ``ArrayDataset`` at once, so change the arrays only between epochs. It
    also fuses torchvision's usual steps on images into one native call. ``repr(loader)`` says which
    of these paths it takes.

    Args:
        dataset: Any map-style dataset.
        batch_size: Samples in a batch, on this rank. ``None`` yields the samples one by one.
        shuffle: Whether to shuffle. By default, a training loader does.
        sampler: Replaces the default sampler, such as to read a partition.
        batch_sampler: Takes the place of ``sampler`` and ``batch_size``.
        num_workers: How many processes read the dataset.
        collate_fn: Makes a batch from a list of samples.
        pin_memory: Whether to pin the batches. Those for a CUDA ``device`` are always pinned.
            A background thread does that for workers' batches, unless this is ``False``.
        drop_last: Leave out a last batch that is short.
        timeout: How many seconds to wait for a worker's batch; 0 for no limit.
        worker_init_fn: Runs at the start of each worker.
        multiprocessing_context: How to start the workers.
        generator: A loader without ``seed`` draws its seed from this, or else from torch's
            generator, once when it is built.
        train: Shuffle, and give all ranks equally many steps. If false, the ranks together yield
            every sample once, in order, and their steps may differ.
        columns: The keys of a dict sample, or the positions in a tuple sample, to keep.
        dtype: The type for all floating columns, or a dict from column to type.
        seed: Seeds the default sampler's order and the random transforms. By default, the loader
            draws a seed from ``generator``. If several ranks split the dataset, their order then
            has seed 0, since they must agree on it.
        num_replicas: How many ranks split the dataset; by default all. Pass 1 to read the whole
            dataset on this rank, such as when it is one client's own.
        group: The process group or one-dimensional ``DeviceMesh`` whose ranks split the dataset.
        device: Where batches arrive. Copies to a GPU overlap the training step.
        **loader_options: ``DataLoader``'s other keywords, such as ``persistent_workers``.

    Raises:
        ValueError: Ranks that train in step would have no batches, the sampler was built for
            another dataset, or two arguments conflict.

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

        The state is equal on ranks that have taken equally many steps, whatever their workers have
        read ahead. Under ``tail="uneven"``, each rank saves its own.

        Args:
            consumed: How many batches of the current iterator the loop has finished. Pass it if a
                wrapper fetches ahead of the loop.

        Raises:
            ValueError: The sampler is not ours, or ``in_order`` is false.
        """
        batches = self._resumable()
        position, passes = self._cursor.point_after(consumed, batches)
        rank = batches.sharding.ranks.rank if self._runs_ahead else None
        saved = _Saved(batches.saved(position), rank, passes, self._seed.saved)
        # The point is one string, because torch.distributed.checkpoint may take each value of a
        # dict from a different rank.
        return {"version": _VERSION, "point": json.dumps(saved._asdict(), sort_keys=True)}

    def load_state_dict(self, state: State) -> None:
        """Continue from a saved point. The numbers of workers and ranks may have changed.

        ``loader.sampler.epoch`` then gives the epoch to continue with, and an open iterator
        continues from the saved point too. A loader without ``seed`` adopts the state's seed. If
        you both load a state and set a later epoch, whichever call comes last wins. If you load a
        state from epoch 5 and then call ``set_epoch(0)``, ``set_epoch(1)`` and so on, the loader
        reads the rest of epoch 5, then epoch 6.

        Args:
            state: What the ``state_dict`` of a loader or of a sampler returned.

        Raises:
            ValueError: The state is from other settings, or cannot be split among these ranks.
        """
        batches, saved = self._resumable(), _read_state(state)
        rank, world_size, _ = batches.sharding.ranks
        owner = saved.only_for_rank
        if owner is not None and (owner, saved.sampler.get("num_replicas")) != (rank, world_size):
            raise ValueError(
                f"state is that of rank {owner}, which ran out before the others under "
                f"tail='uneven', so it does not fit rank {rank} of {world_size}; let each rank "
                "save and load its own, or load the state of the rank with the most steps"
            )
        _refuse_lightning_alone()
        seed = self._seed.after_load(saved.seed)
        position = batches.load(saved.sampler)
        point = Point(position, saved.passes or PassCount(position.epoch))
        self._tracker.load_loader(self._cursor, point)
        self._seed, self._runs_ahead = seed, owner is not None

    def _begin(self, endless: bool) -> Pass:
        _refuse_lightning_alone()  # Lightning loads no state if it takes the epoch for finished.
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
    states = [_read_state(each) for each in states_resumed_by_lightning() if "point" in each]
    if any(saved.sampler.get("position") for saved in states):
        raise ValueError(
            "Lightning is resuming a ShardLoader in mid-epoch, and would skip or repeat "
            "samples; add torchfedshard.integrations.lightning.ShardCallback to its callbacks"
        )


def _read_state(state: State) -> _Saved:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), not {reprlib.repr(state)}")
    if "position" in state:  # It is a sampler's state.
        return _Saved(state)
    version = check_version(state.get("version", _VERSION), _VERSION, "state")
    if state.keys() != {"version", "point"}:
        raise ValueError(
            f"state has the keys {reprlib.repr(list(state))}, not 'version' and 'point'; pass what "
            "ShardLoader.state_dict() gave"
        )
    try:
        point = json.loads(state["point"])
        passes = seed = None
        if version >= 2:
            furthest, repeats = point["passes"]
            passes = PassCount(as_int(furthest, "passes"), as_int(repeats, "passes"))
        if version >= 3 and point["seed"] is not None:
            seed = as_seed(point["seed"])
        return _Saved(dict(point["sampler"]), point["only_for_rank"], passes, seed)
    except (TypeError, ValueError, KeyError):
        raise ValueError(f"state is damaged: its point is {reprlib.repr(state['point'])}") from None
