"""The adapter for Hugging Face Accelerate."""

from collections.abc import Iterable, Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, DataLoaderStateMixin
from torch.utils.data import BatchSampler, DataLoader

from torchfedshard._core.arguments import as_flag
from torchfedshard.integrations._accelerator import on_device_of, refuse_sequence_parallelism
from torchfedshard.integrations._loaders import loading_options, sampler_of
from torchfedshard.loading._loader import (
    DrawnSeeds,
    Loader,
    adopt_seeds,
    drawn_seeds_of,
    has_own_draw,
    rebuilt_as,
)
from torchfedshard.loading._shard_loader import ShardLoader
from torchfedshard.sampling._misuse_guards import drawn_order_error
from torchfedshard.sampling._positions.state import State
from torchfedshard.sampling._sampler import DistributedShardSampler, sharding_of

__all__ = ["PreparedLoader", "prepare"]


def prepare(
    accelerator: Accelerator, loader: DataLoader[object], *, train: bool | None = None
) -> "PreparedLoader":
    """Use this in place of ``accelerator.prepare(loader)``, which would shard the loader again.

    The batches arrive on the accelerator's device. With ``device_placement=False``, they arrive on
    the loader's own ``device``. ``accumulate`` recognises an epoch's last batch, and ``save_state``
    and ``load_state`` keep a training loader's position. Call this function before
    ``accelerator.prepare(model)``, so that DeepSpeed learns the batch size. With
    ``ShardLoader(dataset, batch_size, train=False)``, ``gather_for_metrics`` returns every sample
    once, in order.

    Args:
        accelerator: The job's ``Accelerator``.
        loader: A ``ShardLoader``, or any ``DataLoader`` that batches a ``DistributedShardSampler``.
        train: Whether the loader is for training. By default, a loader counts as an evaluation
            loader if its sampler does not shuffle and has the tail ``"uneven"`` or ``"pad"``.

    Returns:
        A loader whose batches arrive on the accelerator's device, and whose position ``save_state``
        keeps.

    Raises:
        TypeError: The loader's sampler is not a ``DistributedShardSampler``.
        ValueError: The accelerator has ``split_batches=True`` or uses DeepSpeed Ulysses, or the
            sampler gives different samples to ranks that run one model together.

    Examples:
        >>> from torchfedshard import ShardLoader
        >>> loader = prepare(Accelerator(cpu=True), ShardLoader(range(4), 2, shuffle=False))
        >>> list(loader)
        [tensor([0, 1]), tensor([2, 3])]
    """
    if isinstance(loader, PreparedLoader):
        return loader
    if not isinstance(loader, DataLoader) or (sampler := sampler_of(loader)) is None:
        raise TypeError(
            f"loader is a {type(loader).__name__} that does not batch a DistributedShardSampler; "
            "pass a ShardLoader, or leave this loader to accelerator.prepare"
        )
    _check_accelerator(accelerator, sampler)
    if train is None:
        train = sampler.shuffle or sampler.tail not in ("uneven", "pad")
    if not as_flag(train, "train"):
        if accelerator.even_batches and _splits_evaluation(loader, sampler):
            return _evened_out(accelerator, loader, sampler)
        return PreparedLoader(accelerator, loader, sampler)
    if not isinstance(loader, ShardLoader):
        options = loading_options(loader) | {"batch_sampler": loader.batch_sampler}
        if loader.batch_sampler is None:
            options |= {"batch_size": None, "sampler": loader.sampler}
        loader = rebuilt_as(ShardLoader, loader, dataset=loader.dataset, **options)
    _set_micro_batch(accelerator, loader.batch_sampler)
    prepared = _TrainingLoader(accelerator, loader, sampler)
    accelerator.register_for_checkpointing(prepared)
    return prepared


class PreparedLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """What ``prepare`` returns. It has the attributes of the loader that it wraps.

    It is not a ``DataLoader``, so ``accelerator.prepare`` leaves it as it is. Its constructor is
    private.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        loader: DataLoader[object],
        sampler: DistributedShardSampler,
        num_in_last_step: int = 0,
    ) -> None:
        """``gather_for_metrics`` keeps ``num_in_last_step`` samples of the last step; 0 for all."""
        self._accelerator, self._loader, self.sampler = accelerator, loader, sampler
        self._num_in_last_step = num_in_last_step
        self.gradient_state = accelerator.gradient_state

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._deliver(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "batch_sampler":  # Accelerate would build a loader of its own from it.
            raise AttributeError(
                "a prepared loader hides its batch_sampler; leave skip_first_batches out, since "
                "load_state has already skipped the batches that were read"
            )
        return getattr(object.__getattribute__(self, "_loader"), name)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass."""
        (self._loader if isinstance(self._loader, Loader) else self.sampler).set_epoch(epoch)

    def _deliver(self, batches: Iterable[object]) -> Iterator[object]:
        self.begin()
        self.remainder = self._num_in_last_step
        try:
            for step, batch in enumerate(batches, start=1):
                self.end_of_dataloader = self._is_last(step)
                yield on_device_of(self._accelerator, batch)
        finally:
            self.end()

    def _is_last(self, step: int) -> bool:
        return step == len(self)


class _TrainingLoader(PreparedLoader):
    """A prepared loader whose position is part of Accelerate's checkpoints.

    ``save_state`` writes only the main process's state, and ``load_state`` gives that to all.
    """

    _loader: ShardLoader

    def forever(self) -> Iterator[Any]:
        return self._deliver(self._loader.forever())

    def state_dict(self, consumed: int | None = None) -> State:
        if self._accelerator.num_processes > 1 and sharding_of(self.sampler).is_order_drawn:
            raise drawn_order_error("save_state keeps only that of the main process")
        return self._loader.state_dict(consumed)

    def load_state_dict(self, state: State) -> None:
        keeps_own = has_own_draw(self._loader) and not self._accelerator.is_main_process
        own = drawn_seeds_of(self._loader).draws
        self._loader.load_state_dict(state)
        if keeps_own:
            adopt_seeds(self._loader, DrawnSeeds(draws=own, order=None))

    def _is_last(self, step: int) -> bool:
        # A resumed pass is shorter than the loader, so counting its steps would not find the last.
        return self._loader.step >= len(self)


def _set_micro_batch(accelerator: Accelerator, batch_sampler: object) -> None:
    """Tell DeepSpeed the batch size, which Accelerate only finds in a loader that it prepares."""
    key, plugin = "train_micro_batch_size_per_gpu", accelerator.state.deepspeed_plugin
    if plugin is not None and plugin.is_auto(key) and hasattr(batch_sampler, "batch_size"):
        plugin.deepspeed_config[key] = batch_sampler.batch_size


def _check_accelerator(accelerator: Accelerator, sampler: DistributedShardSampler) -> None:
    if accelerator.split_batches:
        raise ValueError(
            "accelerator has split_batches=True, but this loader already yields only one rank's "
            "batches; leave split_batches out, and divide batch_size by the number of ranks"
        )
    refuse_sequence_parallelism(accelerator, "use cp_size, or leave a stock loader to Accelerate")
    config = accelerator.parallelism_config
    replica_size = 1 if config is None else config.tp_size * config.cp_size
    if replica_size > 1 and sampler.num_replicas * replica_size > accelerator.num_processes:
        raise ValueError(
            f"the sampler has num_replicas={sampler.num_replicas}, but {replica_size} ranks run "
            "each copy of the model and need the same batches; give it the data-parallel group="
        )
    if replica_size > 1 and sharding_of(sampler).is_order_drawn:
        raise drawn_order_error("the ranks that run one copy of the model need the same batches")


def _splits_evaluation(loader: DataLoader[object], sampler: DistributedShardSampler) -> bool:
    """Whether the ranks together read one dataset in order, as ``train=False`` makes them."""
    sharding = sharding_of(sampler)
    if sampler.num_replicas == 1 or sharding.data.is_local or loader.batch_size is None:
        return False
    plain = DistributedShardSampler(
        len(loader.dataset),  # type: ignore[arg-type]
        sampler.num_replicas,
        sampler.rank,
        shuffle=False,
        seed=sampler.seed,
        tail="uneven",
    )
    return sharding.settings(0) == sharding_of(plain).settings(0)


def _evened_out(
    accelerator: Accelerator, loader: DataLoader[object], sampler: DistributedShardSampler
) -> PreparedLoader:
    """Return a loader that gives all ranks full batches, with repeats only at the very end.

    ``gather_for_metrics`` needs equal batches, and can cut repeats off only there.
    """
    size, num_ranks = sharding_of(sampler).data.size, sampler.num_replicas
    batch_size = loader.batch_size
    assert batch_size is not None
    whole = BatchSampler(range(size), batch_size, loader.drop_last)
    batches = BatchSamplerShard(whole, num_ranks, sampler.rank)
    options = loading_options(loader) | {"train": False, "batch_sampler": batches}
    even = rebuilt_as(Loader, loader, dataset=loader.dataset, **options)
    num_in_last_step = 0 if loader.drop_last else size % (batch_size * num_ranks)
    return PreparedLoader(accelerator, even, sampler, num_in_last_step)
