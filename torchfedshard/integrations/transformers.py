"""The adapter for the ``Trainer`` of Hugging Face transformers."""

import inspect
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, cast

from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard
from torch.nn import Module
from torch.utils.data import DataLoader, Dataset, SequentialSampler
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from torchfedshard._core.arguments import as_choice, check_version
from torchfedshard.datasets._reading.rank_local import local_data_within
from torchfedshard.integrations._accelerator import on_device_of, refuse_sequence_parallelism
from torchfedshard.integrations._loaders import loading_options
from torchfedshard.loading._shard_loader import ShardLoader
from torchfedshard.sampling._positions.state import State
from torchfedshard.sampling._sampler import DistributedShardSampler

__all__ = ["ShardTrainer"]

_KEY, _VERSION = "ShardResumeCheck", 2
_OPTIONS_BY_ROW = ("partition", "weights", "balance")
"""The sampler's options that refer to the training set's rows by their positions."""
_REORDERING_ARGUMENTS = ("packing", "shuffle_dataset")
"""The arguments under which TRL's trainers merge or reorder the rows that they are given."""


class ShardTrainer(Trainer):
    """A ``Trainer`` that reads its training set through a ``DistributedShardSampler``.

    It resumes as any ``Trainer`` does, with the random draws of an unbroken run. The number of
    ranks may change if the global batch size stays the same, or if the Trainer's count of steps
    otherwise leads to the same place in the data. Its ``eval_loss`` is the one that a single
    process computes.

    Args:
        *args: For ``Trainer``.
        sampler_options: Keywords for ``DistributedShardSampler``, such as ``partition``. By default
            the seed is ``args.data_seed``, or else ``args.seed``.
        **kwargs: For ``Trainer``.

    Raises:
        ValueError: ``sampler_options`` refers to rows that another base class, such as TRL's
            ``SFTTrainer``, shuffles, packs or drops. Or training starts with ``tail="uneven"``,
            epochs of unequal length, ``split_batches`` or DeepSpeed Ulysses, or from a checkpoint
            of other settings.

    Examples:
        >>> import torch
        >>> from transformers import TrainingArguments
        >>> args = TrainingArguments("run", per_device_train_batch_size=2, use_cpu=True)
        >>> samples, options = [{"input": x} for x in range(4)], {"shuffle": False}
        >>> model = torch.nn.Linear(1, 1)
        >>> trainer = ShardTrainer(model, args, train_dataset=samples, sampler_options=options)
        >>> list(trainer.get_train_dataloader())
        [{'input': tensor([0, 1])}, {'input': tensor([2, 3])}]
    """

    gather_function: Callable[..., object]

    def __init__(
        self, *args: Any, sampler_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if sampler_options is not None and not isinstance(sampler_options, Mapping):
            raise TypeError(
                "sampler_options must be a dict of DistributedShardSampler's keywords, not "
                f"{reprlib.repr(sampler_options)}"
            )
        super().__init__(*args, **kwargs)
        self.sampler_options = dict(sampler_options or {})
        self.add_callback(ShardResumeCheck)
        # The position of train_dataset among the arguments depends on the next base class.
        arguments = inspect.signature(super().__init__).bind_partial(*args).arguments | kwargs
        self._refuse_moved_rows(arguments.get("train_dataset"))

    def get_train_dataloader(self) -> DataLoader[object]:
        """Return this rank's loader, with the Trainer's batch size, collator and workers."""
        if self.accelerator.split_batches:
            raise ValueError(
                "accelerator_config has split_batches=True, but the sampler splits the samples "
                "already; leave it out, and divide the batch size by the number of ranks"
            )
        if type(self)._get_train_sampler is not ShardTrainer._get_train_sampler:
            raise TypeError(
                f"{type(self).__name__} overrides _get_train_sampler, which ShardTrainer would "
                "ignore; describe the order with sampler_options"
            )
        strategy = self.args.train_sampling_strategy
        as_choice(strategy, "train_sampling_strategy", ("random", "sequential"))
        if not self.args.dataloader_in_order:
            raise ValueError(
                "with dataloader_in_order=False no checkpoint can say which batches were trained "
                "on; leave it out"
            )
        refuse_sequence_parallelism(self.accelerator, "use cp_size, or a stock Trainer")
        self._refuse_moved_rows(self.train_dataset)  # The options may have been set since.
        stock = super().get_train_dataloader()
        loader = _EqualEpochs(
            stock.dataset,
            self._train_batch_size,
            sampler=self._sampler_for(stock.dataset),
            drop_last=self.args.dataloader_drop_last,
            seed=self.args.seed,
            **loading_options(stock),
        )
        loader.accelerator = self.accelerator
        return loader

    def get_resumed_dataloader(
        self, dataloader: DataLoader[object], num_batches: int
    ) -> DataLoader[object]:
        """Return the loader itself, which has been moved to the checkpoint's position."""
        if isinstance(dataloader, _EqualEpochs):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def evaluation_loop(
        self, dataloader: DataLoader[object], *args: Any, **kwargs: Any
    ) -> EvalLoopOutput:
        """Run the Trainer's loop, and score each batch as a single process would."""
        is_split = isinstance(getattr(dataloader, "batch_sampler", None), BatchSamplerShard)
        if is_split and any(len(s.sizes) > 1 for _, s in local_data_within(dataloader.dataset)):
            raise ValueError(
                "the evaluation set is a silo's own, and the Trainer would split it among the "
                "ranks; evaluate on a dataset that all ranks share"
            )
        if self.gather_function == self.accelerator.gather:
            # Seq2SeqTrainer sets this, and would count the repeats that fill the last step.
            self.gather_function = self.accelerator.gather_for_metrics
        averages = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = averages and self._replica_size() > 1
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = averages

    def prediction_step(
        self, model: Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Leave the repeats with which Accelerate fills a short last batch out of its loss."""
        step = super().prediction_step
        loss, logits, labels = step(model, inputs, prediction_loss_only, *args, **kwargs)
        if loss is not None and (short := self._short_last_batch()) is not None:
            # Every rank takes part, since a forward pass may be a collective.
            batch, is_own = short
            short_loss = step(model, batch, True, *args, **kwargs)[0]
            loss = short_loss if is_own else loss
        return loss, logits, labels

    def _short_last_batch(self) -> tuple[Any, bool] | None:
        """Return the short last batch without its repeats, and whether this rank has that batch.

        Return ``None`` before the last step, and if Accelerate has filled up no batch.
        """
        state = self.accelerator.gradient_state
        shard = getattr(loader := state.active_dataloader, "batch_sampler", None)
        if not (state.end_of_dataloader and isinstance(shard, BatchSamplerShard)):
            return None
        is_in_order = isinstance(getattr(shard.batch_sampler, "sampler", None), SequentialSampler)
        if not is_in_order or shard.split_batches or self._replica_size() > 1:
            return None
        owner, count = divmod(max(state.remainder, 0), shard.batch_size)
        if count == 0:
            return None
        samples = [loader.dataset[index] for index in range(len(loader.dataset))[-count:]]
        return loader.collate_fn(samples), owner == shard.process_index

    def _replica_size(self) -> int:
        """How many ranks run one copy of the model, and so need the same batches."""
        return self.get_tp_size() * self.get_cp_size()

    def _refuse_moved_rows(self, given: object) -> None:
        """Raise if the sampler's options refer to rows of ``given`` that the trainer has moved."""
        by_row = [name for name in _OPTIONS_BY_ROW if self.sampler_options.get(name) is not None]
        if not by_row:
            return
        problem = f"{by_row[0]} in sampler_options refers to the rows of train_dataset by position"
        selecting = "give the trainer one client's rows, as train_dataset.select(partition[client])"
        for name in _REORDERING_ARGUMENTS:
            if getattr(self.args, name, False):
                raise ValueError(
                    f"{problem}, but under {name}=True the trainer moves those rows; leave {name} "
                    f"out, or {selecting}"
                )
        kept = self.train_dataset
        if isinstance(given, Sized) and isinstance(kept, Sized) and len(kept) != len(given):
            raise ValueError(
                f"{problem}, but the trainer has turned its {len(given)} rows into {len(kept)}. "
                "TRL drops a row that has nothing to learn from within max_length; raise "
                f"max_length, remove such rows beforehand, or {selecting}"
            )

    def _sampler_for(self, dataset: Dataset[object]) -> DistributedShardSampler:
        args, replica_size = self.args, self._replica_size()
        defaults: dict[str, Any] = {
            "shuffle": args.train_sampling_strategy == "random",
            "seed": args.seed if args.data_seed is None else args.data_seed,
        }
        if "group" not in self.sampler_options:
            defaults["num_replicas"] = args.world_size // replica_size
            defaults["rank"] = args.process_index // replica_size
        sampler = DistributedShardSampler(dataset, **defaults | self.sampler_options)
        if sampler.tail == "uneven" and sampler.num_replicas > 1:
            raise ValueError(
                "sampler_options has tail='uneven', but the Trainer needs equally many steps on "
                "all ranks; use tail='repeat' or tail='drop'"
            )
        return sampler


class _EqualEpochs(ShardLoader):
    """The Trainer's loader. It moves batches to the device, and refuses epochs of unequal length.

    The Trainer measures only the first epoch, and would cut longer ones short.
    """

    sampler: DistributedShardSampler
    accelerator: Accelerator

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # The Trainer itself moves only tensors. It leaves other objects with a `to` method, such as
        # the graphs of PyG, to Accelerate's loader, which this loader replaces.
        return map(partial(on_device_of, self.accelerator), super().__iter__())

    def set_epoch(self, epoch: int) -> None:
        length = len(self)
        super().set_epoch(epoch)
        if len(self) != length:
            raise ValueError(
                f"epoch {epoch} has {len(self)} batches on each rank and an earlier one had "
                f"{length}, but the Trainer needs epochs of one length; keep the clients' sizes "
                "fixed, or cap them with num_samples in sampler_options"
            )


class ShardResumeCheck(TrainerCallback):
    """Keeps the loader's position in each checkpoint, and checks it against the count of steps.

    Checkpoints name this class, so it cannot be renamed.
    """

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> None:
        loader, saved = kwargs["train_dataloader"], _saved_by_callbacks(state).get(_KEY)
        if not isinstance(loader, _EqualEpochs) or not state.global_step or args.ignore_data_skip:
            return
        accumulated = args.gradient_accumulation_steps
        updates = -(-len(loader) // accumulated)
        epoch, done = divmod(state.global_step, updates)
        if saved is not None and "loader" in saved:
            check_version(saved["version"], _VERSION, "ShardTrainer's part of the checkpoint")
            loader.load_state_dict(saved["loader"])
        else:
            _check_settings(loader, accumulated, saved)
            loader.sampler.set_epoch(epoch)
            consumed = min(done * accumulated, len(loader))
            loader.load_state_dict(loader.state_dict(consumed))

        # The Trainer takes as many batches as its count of steps leaves of the epoch. The loader
        # may have fewer left, as long as the last update gets one.
        fewer = loader.step - done * accumulated
        if loader.sampler.epoch != epoch or not 0 <= fewer <= (len(loader) - 1) % accumulated:
            raise ValueError(
                f"the checkpoint stands at batch {loader.step} of epoch {loader.sampler.epoch}, "
                "but with these ranks, batch size and accumulation the Trainer would resume step "
                f"{state.global_step} at batch {done * accumulated} of epoch {epoch}; keep the "
                "global batch size (ranks x batch size x accumulation) as it was, or pass "
                "ignore_data_skip=True to begin at an epoch's start"
            )

    def on_step_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> None:
        if isinstance(loader := kwargs["train_dataloader"], _EqualEpochs):
            _saved_by_callbacks(state)[_KEY] = {"version": _VERSION, "loader": loader.state_dict()}


def _saved_by_callbacks(state: TrainerState) -> dict[str, State]:
    """Return what a checkpoint keeps for callbacks. transformers annotates this dict as a list."""
    return cast(dict[str, State], state.stateful_callbacks)


def _check_settings(loader: _EqualEpochs, accumulated: int, saved: State | None) -> None:
    """Raise unless the settings are those in a checkpoint of version 1, which has no position."""
    if saved is None:
        return
    settings = dict(saved["settings"])
    now = {
        "batch_size": loader.batch_size,
        "dataloader_drop_last": loader.drop_last,
        "gradient_accumulation_steps": accumulated,
        "num_replicas": loader.sampler.num_replicas,
    }
    for name, value in now.items():
        if (before := settings.pop(name)) != value:
            raise ValueError(
                f"the checkpoint is from other settings: {name} was {before!r} and is now "
                f"{value!r}. Resume as it was saved, or pass ignore_data_skip=True to begin at an "
                "epoch's start"
            )
    loader.load_state_dict(settings | {"num_replicas": now["num_replicas"]})
