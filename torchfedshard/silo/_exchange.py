"""The collective that moves samples between ranks."""

import secrets
from collections.abc import Callable
from typing import Any, Literal

import torch.distributed as dist

from torchfedshard._core.arguments import as_flag
from torchfedshard._core.arrays import IntArray, read_only
from torchfedshard._core.files import PathLike
from torchfedshard._core.labels import Labels
from torchfedshard._core.types import MapDataset, Mask, Numbers
from torchfedshard._distributed.communicator import Communicator
from torchfedshard.silo._arguments import ExchangeArguments
from torchfedshard.silo._dataset import ExchangedDataset
from torchfedshard.silo._local_plan import local_plan
from torchfedshard.silo._sample_transfer import SampleTransfer
from torchfedshard.silo._storage.writing import DiskWriter, MemoryWriter, StoreWriter
from torchfedshard.silo._transport.channel import CHUNK_BYTES, Channel


def exchange_samples(
    dataset: MapDataset[object],
    clusters: Labels,
    *,
    transition: Numbers | None = None,
    rounding: Literal["floor", "even"] = "even",
    max_moves: int | float | None = None,
    max_latency: float | None = None,
    uplink: Numbers | None = None,
    downlink: Numbers | None = None,
    links: Numbers | Labels | None = None,
    compute: float | None = None,
    max_round_time: float | None = None,
    sizes: Numbers | Literal["free"] | None = None,
    min_size: int = 1,
    pool_size: int = 0,
    features: Numbers | None = None,
    private: Mask | None = None,
    approve: Callable[[IntArray], object] | None = None,
    ids: Labels | None = None,
    keys: Labels | None = None,
    copy: bool = False,
    seed: int | None = None,
    store: PathLike | None = None,
    group: "dist.ProcessGroup | None" = None,
    chunk_bytes: int = CHUNK_BYTES,
    progress: bool = True,
) -> ExchangedDataset:
    """Move samples between ranks that each have only their own data. A collective.

    Each rank ends with the samples that ``Exchange.apply`` would give its client if all ranks could
    read one dataset: the samples that stayed, and then those that arrived. If anything fails on one
    rank, all ranks raise an error, but the others learn only the failed rank and the error's type.
    ``dataset`` is not changed.

    Raw samples leave their rank, unencrypted, and the planning rank sees all ranks' cluster counts.

    Args:
        dataset: This rank's map-style dataset, or an earlier result. Samples are tensors, arrays,
            PIL images, numbers, strings or bytes, alone or in tuples, lists and dicts. A random
            transform is refused: wrap the result in ``TransformedDataset`` instead.
        clusters: The cluster of each sample of ``dataset``, such as its class.
        transition: This rank's clusters x ranks fractions, as in ``Exchange.from_transition``.
            Without it, the group's first rank plans as ``plan_exchange`` does.
        rounding: How ``transition`` becomes whole samples, as in ``Exchange.from_transition``.
        max_moves: For the planner: how many samples may move in all, as a count or as a fraction
            below 1.
        max_latency: For the planner: the most seconds that a rank may spend on sending and
            receiving.
        uplink: The seconds that each rank needs to send one sample; 1 by default.
        downlink: For the planner: the seconds that each rank needs to receive one sample.
        links: For the planner: ``links[sender][receiver]`` allows that route. Or a label for each
            rank, which links those with the same label.
        compute: For the planner: the seconds that this rank takes for one sample in a round. All
            ranks or none pass it. Slow ranks then end with fewer samples.
        max_round_time: With ``compute``: stop shortening the round at this many seconds.
        sizes: In place of ``compute``: each rank's size afterwards, or ``"free"``.
        min_size: With ``compute`` or ``sizes``: no rank shrinks below this size.
        pool_size: For the planner: how many samples all ranks together offer to the pool. Only
            ``ExchangedDataset.gather_pool`` sends them. ``links`` must allow each rank that offers
            samples to send to every other rank.
        features: One row of numbers for each of this rank's samples. The rank then sends typical
            samples of each cluster, as in ``Exchange.apply``. Features never travel.
        private: A boolean mask of this rank's samples that neither leave nor join its pool. Samples
            that were private in an earlier exchange stay private, also inside ``Subset``,
            ``ConcatDataset`` and our wrappers. If any other wrapper holds the earlier result, mark
            them here again.
        approve: A function that gets this rank's ``ExchangedDataset.sent``, the pool included,
            before any sample leaves. Nothing moves unless it returns ``True`` on every rank that
            passes such a function.
        ids: One value for each sample that this rank had before any exchange, such as its file
            name. They never travel. ``open_store`` then recognises the dataset by these values
            instead of by its samples.
        keys: The label of each cluster, in the order of ``transition``'s rows. By default, these
            are the sorted clusters of all ranks, except those whose samples are all private. You
            may leave those clusters out too.
        copy: Senders also keep the samples that they send.
        seed: Picks the samples to move at random. With neither ``seed`` nor ``features``, a rank
            sends its first samples of each cluster.
        store: A folder for this rank's arrivals, which otherwise stay in memory. Each rank needs a
            folder of its own. ``open_store`` reads it after a restart.
        group: The ranks that take part; by default all.
        chunk_bytes: The most bytes that a rank sends, or receives, at once. The smallest value
            across ranks is used.
        progress: Show a progress bar on each machine's first rank, if the transfer takes more than
            a few seconds.

    Returns:
        This rank's samples after the exchange, with their origin and a ledger of what left. After a
        planned exchange, print it to see the round's time, the skew and the binding limit.

    Raises:
        ValueError: If an argument is wrong on any rank, the ranks disagree or number their
            classes differently, reading a sample is random, or a rank does not approve.
        TypeError: If an argument has the wrong type, or a sample cannot travel.
        RuntimeError: If reading a sample fails, data is damaged on the way, or a rank is lost.
        OSError: If a store cannot be written.

    Examples:
        >>> # Under torchrun each rank passes its own data, and a transition column for each rank.
        >>> samples = ["ant", "bee", "cat", "dog"]
        >>> result = exchange_samples(samples, [6, 6, 4, 4], transition=[[0.5], [1.0]])
        >>> len(result), [result[position] for position in result.pool]
        (4, ['cat', 'ant', 'bee'])
    """
    communicator = Communicator(group, "exchange_samples")
    limits = {
        "max_moves": max_moves,
        "max_latency": max_latency,
        "downlink": downlink,
        "links": links,
        "compute": compute,
        "max_round_time": max_round_time,
        "sizes": sizes,
    }
    keywords: dict[str, Any] = {
        "transition": transition,
        "rounding": rounding,
        "limits": limits,
        "uplink": uplink,
        "min_size": min_size,
        "pool_size": pool_size,
        "features": features,
        "private": private,
        "approve": approve,
        "ids": ids,
        "keys": keys,
        "copy": copy,
        "seed": seed,
        "store": store,
        "chunk_bytes": chunk_bytes,
        "progress": progress,
    }
    arguments = ExchangeArguments(dataset, clusters, **keywords)
    with communicator.together():
        arguments.check(communicator)
        announcement = arguments.announcement(communicator.global_rank)
    announcements = communicator.gather(announcement | {"token": secrets.token_hex(16)})

    writer: StoreWriter = MemoryWriter()
    try:
        with communicator.together():
            arguments.agree(announcements)
            if arguments.store is not None:
                writer = DiskWriter(arguments.store, announcements[0]["token"])
        result = _run(arguments, Channel(communicator, arguments.chunk_bytes), writer)
    except BaseException:
        writer.clean_up(succeeded=False)
        raise
    writer.clean_up(succeeded=True)
    return result


def _run(arguments: ExchangeArguments, channel: Channel, writer: StoreWriter) -> ExchangedDataset:
    communicator = channel.communicator
    plan = local_plan(arguments, channel)
    _require_approval(arguments, plan.sent, communicator)
    with communicator.together():
        transfer = SampleTransfer(arguments, plan, communicator)
    description = transfer.run(channel, writer)
    with communicator.together():
        writer.finish(description)
    # Only a rename is left, so the stores of all ranks appear at nearly the same moment.
    with communicator.together():
        return ExchangedDataset._of(transfer.source, writer.commit(), description)


def _require_approval(
    arguments: ExchangeArguments, sent: IntArray, communicator: Communicator
) -> None:
    """Raise on all ranks unless each ``approve`` returns ``True``. An error in it counts as no."""
    cause = None
    try:
        answer = True if arguments.approve is None else arguments.approve(read_only(sent.copy()))
        approved = as_flag(answer, "the result of approve")
    except Exception as error:
        approved, cause = False, error
    answers = zip(arguments.global_ranks, communicator.gather(approved), strict=True)
    if refusers := [f"rank {rank}" for rank, agrees in answers if not agrees]:
        raise ValueError(
            f"{' and '.join(refusers)} refused the exchange, so nothing has moved: approve must "
            "return True. Mark what may not leave with private=, or send less"
        ) from cause
