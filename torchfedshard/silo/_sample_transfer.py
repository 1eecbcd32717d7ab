"""Carries out a rank's part of an exchange, and writes the files of its result."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchfedshard._core.arrays import IntArray
from torchfedshard._distributed.communicator import Communicator
from torchfedshard.silo._dataset import ExchangedDataset
from torchfedshard.silo._digests import digest_of
from torchfedshard.silo._encoded_samples import EncodedSamples, EncodedSender, EncodedSink
from torchfedshard.silo._encoding.keys import keys_to_json
from torchfedshard.silo._encoding.raw import bytes_of
from torchfedshard.silo._local_plan import LocalPlan
from torchfedshard.silo._request import Request
from torchfedshard.silo._row_samples import RowSamples, RowSender, RowSink, layout_of, row_sinks
from torchfedshard.silo._storage.writing import StoreWriter
from torchfedshard.silo._transport.channel import Channel
from torchfedshard.silo._transport.progress import progress_bar

# After the samples comes a row for each: its origin (two numbers), its cluster and its size.
_METADATA_WIDTH = 4


class SampleTransfer:
    """What one rank sends and receives.

    Where the dataset is an earlier result, the rank sends itself the earlier arrivals that stay,
    so the new result needs only the first dataset.
    """

    def __init__(self, request: Request, plan: LocalPlan, communicator: Communicator) -> None:
        self._request, self._plan, self._communicator = request, plan, communicator
        self._samples = _samples_of(request.dataset)
        self.source = self._samples.source
        self._staying = plan.after[communicator.rank]
        num_own = np.searchsorted(self._staying, len(self._samples.kept))
        self._own = self._staying[:num_own]
        by_receiver = dict(enumerate(plan.after)) | {communicator.rank: self._staying[num_own:]}
        self._outgoing = {receiver: each for receiver, each in by_receiver.items() if len(each)}

    def _announcement(self, num_arriving: int) -> dict[str, Any]:
        return {
            "size": len(self._own) + num_arriving,
            "num_sent": sum(map(len, self._outgoing.values())),
            "pool_seconds": self._plan.pool_seconds,
            "layout": self._samples.layout,
            "digest": self._digest(),
        }

    def _digest(self) -> str:
        """Identify this rank's part, so that an exchange that is repeated has the same id.

        All ranks see it, and a digest of a few values can be guessed. So it leaves out the ids, the
        mask, and the clusters of the samples that stay.
        """
        request, plan = self._request, self._plan
        earlier = [each._description.get("exchange") for each in request.lineage.results]
        settings = [earlier, keys_to_json(plan.keys), request.seed, request.copy, len(plan.pool)]
        return digest_of(settings, request.lineage.origin, plan.sent, plan.codes[plan.sent[:, 0]])

    def run(self, channel: Channel, writer: StoreWriter) -> dict[str, Any]:
        """Fill ``writer``, and return the description that goes with its files. A collective."""
        communicator, samples = self._communicator, self._samples
        sending = [len(self._outgoing.get(rank, ())) for rank in range(communicator.size)]
        arriving = communicator.swap_rows(np.array(sending, np.int64))
        announcements = communicator.gather(self._announcement(int(arriving.sum())))
        senders = sorted(arriving.nonzero()[0].tolist(), key=lambda s: s != communicator.rank)
        parts = arriving[senders].tolist()
        alike = all(each["layout"] == announcements[0]["layout"] for each in announcements)
        rows = samples if alike and isinstance(samples, RowSamples) else None

        with communicator.together():
            streams = {
                receiver: EncodedSender(samples, each) if rows is None else RowSender(rows, each)
                for receiver, each in self._outgoing.items()
            }
            sinks: Sequence[EncodedSink | RowSink] = (
                [EncodedSink(writer, part) for part in range(len(parts))]
                if rows is None
                else row_sinks(writer, rows, parts)
            )
        is_leader = communicator.rank == 0 or os.environ.get("LOCAL_RANK") == "0"
        shown = self._request.progress and is_leader
        total = sum(each["num_sent"] for each in announcements)
        with progress_bar("exchange_samples", total, shown) as show:
            channel.send(
                streams,
                dict(zip(senders, sinks, strict=True)),
                lambda: sum(stream.num_sent for stream in streams.values()),
                show,
            )
        with communicator.together():
            metadata = {
                receiver: self._metadata(self._outgoing[receiver], stream.lengths)
                for receiver, stream in streams.items()
            }
        received = channel.send_tables(metadata, senders)

        with communicator.together():
            tables = [received[sender].reshape(-1, _METADATA_WIDTH) for sender in senders]
            for sender, count, table, sink in zip(senders, parts, tables, sinks, strict=True):
                if len(table) != count or table[:, 3].sum() != sink.num_bytes:
                    raise RuntimeError(f"the data from rank {sender} has the wrong size")
            self._write_tables(writer, tables, with_lengths=rows is None)
            return {
                "exchange": digest_of([each["digest"] for each in announcements]),
                "rank": communicator.rank,
                "global_rank": communicator.global_rank,
                "ids": self._request.ids_digest,
                "keys": keys_to_json(self._plan.keys),
                "source_length": len(samples.source),
                "layout": None if rows is None else rows.layout,
                "parts": parts,
                "sizes": [each["size"] for each in announcements],
                "pool_latency": sum((each["pool_seconds"] for each in announcements), 0.0),
            }

    def _metadata(self, positions: IntArray, lengths: IntArray) -> IntArray:
        origin = self._request.lineage.origin.take(positions, axis=0)
        return np.column_stack([origin, self._plan.codes[positions], lengths])

    def _write_tables(
        self, writer: StoreWriter, arrived: list[IntArray], with_lengths: bool
    ) -> None:
        metadata = np.concatenate([self._metadata(self._own, np.zeros_like(self._own)), *arrived])
        tables = {
            "kept": self._samples.kept[self._own],
            "origin": metadata[:, :2],
            "clusters": metadata[:, 2],
            "pool": np.searchsorted(self._staying, self._plan.pool),
            "private": np.flatnonzero(self._request.lineage.private[self._staying]),
            "sent": self._plan.sent,
        }
        if with_lengths:
            tables["lengths"] = metadata[len(self._own) :, 3]
        for name, table in tables.items():
            data = bytes_of(table.astype("<i8", copy=False))
            writer.create(name, len(data))
            writer.write(name, 0, data)


def _samples_of(dataset: Any) -> EncodedSamples | RowSamples:
    if isinstance(dataset, ExchangedDataset):
        return dataset._samples
    everything = np.arange(len(dataset))
    if layout_of(dataset) is None:
        return EncodedSamples(dataset, everything, {}, [], everything[:0])
    return RowSamples(dataset, everything, {}, 0)
