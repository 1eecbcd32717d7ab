"""The collective that gives every rank the samples that all ranks offer to the pool."""

from typing import Any

import numpy as np
import torch

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._distributed.communicator import Communicator, describe_disagreement
from torchfedshard._distributed.ranks import Group
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.datasets._arrays.tree import map_columns
from torchfedshard.datasets._reading.wrapped_reader import reader_of
from torchfedshard.silo._digests import digest_of
from torchfedshard.silo._encoded_samples import EncodedSamples, encoded_sinks
from torchfedshard.silo._encoded_senders import Outgoing, encoded_senders
from torchfedshard.silo._row_samples import RowSamples, RowSender, row_sinks
from torchfedshard.silo._sample_dataset import SampleDataset
from torchfedshard.silo._storage.sinks import check_complete
from torchfedshard.silo._storage.writing import MemoryWriter
from torchfedshard.silo._transport.channel import CHUNK_BYTES, Channel

_PROTOCOL = 2
"""The version of the ranks' messages. Ranks compare it, as silos upgrade at different times."""
_NONE_KEPT = np.empty(0, np.int64)


def gather_pool(
    samples: EncodedSamples | RowSamples,
    pool: IntArray,
    description: dict[str, Any],
    is_safe: bool,
    group: Group,
) -> SampleDataset:
    """Send the ``samples`` at the positions ``pool`` to all ranks, and return the whole pool.

    ``samples`` and ``description`` belong to one result. ``is_safe`` is false if that result's
    private mask cannot be trusted.
    """
    communicator, sizes = Communicator(group, "gather_pool"), description["sizes"]
    if group is None and len(sizes) < communicator.size:
        # A collective would wait for the ranks outside the sub-group, which make no call.
        raise _wrong_group(len(sizes), communicator.size)
    announcements = communicator.gather(
        {
            "common": {
                "the protocol of torchfedshard": _PROTOCOL,
                "the exchange": description.get("exchange"),
                "sizes": sizes,
            },
            "is_safe": is_safe,
            "owner": description.get("rank", communicator.rank),
            "layout": digest_of(samples.layout),
            "count": len(pool),
        }
    )
    _check_results(announcements)

    channel, counts = Channel(communicator, CHUNK_BYTES), [each["count"] for each in announcements]
    alike = all(each["layout"] == announcements[0]["layout"] for each in announcements)
    if alike and samples.layout and isinstance(samples, RowSamples):
        return SampleDataset(_gather_rows(samples, pool, counts, channel), sum(counts))
    gathered = _gather_encoded(samples, pool, counts, channel)
    return SampleDataset(gathered, sum(counts), reader_of(samples.source).form())


def _check_results(announcements: list[dict[str, Any]]) -> None:
    """Raise unless the ranks' results fit together. All ranks reach the same verdict."""
    if difference := describe_disagreement([each["common"] for each in announcements]):
        raise ValueError(
            f"the ranks hold results of different exchanges: {difference}; call gather_pool on "
            "the results of one exchange_samples, or on its stores"
        )
    if (num_ranks := len(announcements[0]["common"]["sizes"])) != len(announcements):
        raise _wrong_group(num_ranks, len(announcements))
    for rank, each in enumerate(announcements):
        if each["owner"] != rank:
            raise ValueError(
                f"rank {rank} holds the result of rank {each['owner']}; open each silo's own "
                "store, and start each silo as the same rank"
            )
        if not each["is_safe"]:
            raise ValueError(
                f"the store of rank {rank} cannot tell whether its dataset was reordered, which "
                "would put private samples in its pool; exchange the results again with private=, "
                "max_moves=0 and pool_size="
            )


def _wrong_group(num_exchanged: int, num_ranks: int) -> ValueError:
    return ValueError(
        f"the exchange was among {num_exchanged} ranks, but group has {num_ranks}; call "
        "gather_pool on the same ranks, with the group= that exchange_samples was given"
    )


def _gather_rows(
    rows: RowSamples, pool: IntArray, counts: list[int], channel: Channel
) -> RowSamples:
    communicator, writer = channel.communicator, MemoryWriter()
    with communicator.together():
        streams = {receiver: RowSender(rows, pool) for receiver in range(communicator.size)}
        sinks = row_sinks(writer, rows, counts)
    channel.send(streams, dict(enumerate(sinks)))
    with communicator.together():
        check_complete(zip(range(communicator.size), sinks, counts, strict=True))
        return RowSamples(_without_rows(rows.source), _NONE_KEPT, writer.commit(), sum(counts))


def _gather_encoded(
    samples: EncodedSamples | RowSamples, pool: IntArray, counts: list[int], channel: Channel
) -> EncodedSamples:
    communicator, writer = channel.communicator, MemoryWriter()
    ranks = range(communicator.size)
    with communicator.together():
        encoded = bytearray()  # Each sample is read once, for all receivers.
        # The exchange has already decided which samples are private. So opening a store is allowed
        # here, and only reading a private sample is an error.
        outgoing = Outgoing(
            samples.read, samples.draws(), is_declared=True, blocks=samples.blocks()
        )
        for piece in encoded_senders(outgoing, {0: pool})[0]:
            encoded.extend(piece)
        sinks = encoded_sinks(writer, communicator.size)
    channel.send(dict.fromkeys(ranks, (np.frombuffer(encoded, np.uint8),)), dict(enumerate(sinks)))
    with communicator.together():
        check_complete(zip(ranks, sinks, counts, strict=True))
        lengths = np.concatenate([sink.extents()[:, 1] for sink in sinks])
        return EncodedSamples((), _NONE_KEPT, writer.commit(), counts, lengths)


def _without_rows(source: ArrayDataset) -> ArrayDataset:
    """Return an empty dataset with the same columns.

    The columns are copied, because pickling the pool would otherwise save the silo's own data.
    """

    def emptied(column: torch.Tensor | Array) -> torch.Tensor | Array:
        return column[:0].clone() if isinstance(column, torch.Tensor) else np.array(column[:0])

    return ArrayDataset(map_columns(emptied, source.data))
