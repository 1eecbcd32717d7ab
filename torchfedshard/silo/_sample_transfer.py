"""Carries out a rank's part of an exchange, and writes the files of its result."""

import os
from collections.abc import Sequence

import numpy as np

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._core.types import MapDataset
from torchfedshard._distributed.communicator import Communicator
from torchfedshard.datasets._array_dataset import ArrayDataset
from torchfedshard.silo._arguments import ExchangeArguments
from torchfedshard.silo._dataset import ExchangedDataset
from torchfedshard.silo._digests import digest_of
from torchfedshard.silo._encoded_samples import EncodedSamples, encoded_sinks
from torchfedshard.silo._encoded_senders import EncodedSender, Outgoing, encoded_senders
from torchfedshard.silo._encoding.keys import keys_to_json
from torchfedshard.silo._encoding.raw import bytes_of
from torchfedshard.silo._fingerprint import Fingerprint, fingerprint_of
from torchfedshard.silo._local_plan import LocalPlan
from torchfedshard.silo._row_samples import RowSamples, RowSender, layout_of, row_sinks
from torchfedshard.silo._storage.sinks import EncodedSink, RowSink, check_complete
from torchfedshard.silo._storage.writing import StoreWriter
from torchfedshard.silo._transport.channel import Channel, Sink
from torchfedshard.silo._transport.progress import progress_bar

# After its samples, a rank sends a row for each sample: the origin (two numbers) and the cluster.
_METADATA_WIDTH = 3


class SampleTransfer:
    """What one rank sends and receives.

    If the dataset is an earlier result, the rank sends itself those earlier arrivals that stay. The
    new result then depends only on the rank's original dataset, not on the earlier result.
    """

    def __init__(
        self, arguments: ExchangeArguments, plan: LocalPlan, communicator: Communicator
    ) -> None:
        self._arguments, self._plan, self._communicator = arguments, plan, communicator
        self._samples = _samples_of(arguments.dataset)
        self.source = self._samples.source
        self._staying = plan.after[communicator.rank]
        num_own = np.searchsorted(self._staying, len(self._samples.kept))
        self._own = self._staying[:num_own]
        by_receiver = dict(enumerate(plan.after)) | {communicator.rank: self._staying[num_own:]}
        self._outgoing = {receiver: each for receiver, each in by_receiver.items() if len(each)}

    def run(self, channel: Channel, writer: StoreWriter) -> dict[str, object]:
        """Fill ``writer``, and return the description that goes with its files. A collective."""
        communicator, samples = self._communicator, self._samples
        sending = [len(self._outgoing.get(rank, ())) for rank in range(communicator.size)]
        arriving = communicator.swap_rows(np.array(sending, np.int64))
        announcements = communicator.gather(
            {
                "size": len(self._own) + int(arriving.sum()),
                "pool_seconds": self._plan.pool_seconds,
                "layout": digest_of(samples.layout),
                "exchange": self._identity(),
            }
        )
        senders = sorted(arriving.nonzero()[0].tolist(), key=lambda s: s != communicator.rank)
        parts = arriving[senders].tolist()
        alike = all(each["layout"] == announcements[0]["layout"] for each in announcements)
        rows = samples if alike and samples.layout and isinstance(samples, RowSamples) else None

        sinks: Sequence[EncodedSink | RowSink]
        streams: dict[int, EncodedSender | RowSender]
        with communicator.together():
            outgoing = self._outgoing.items()
            if rows is None:
                streams = dict(self._encoded_senders())
                sinks = encoded_sinks(writer, len(parts))
            else:
                streams = {to: RowSender(rows, each) for to, each in outgoing}
                sinks = row_sinks(writer, rows, parts)
            fingerprint = self._fingerprint()
            metadata = {to: self._metadata(each) for to, each in outgoing}

        def count_done() -> int:
            num_sent = sum(stream.num_sent for stream in streams.values())
            return num_sent + sum(sink.num_received for sink in sinks)

        is_leader = communicator.rank == 0 or os.environ.get("LOCAL_RANK") == "0"
        shown = self._arguments.progress and is_leader
        with progress_bar("exchange_samples", sum(sending) + sum(parts), shown) as show:
            by_sender: dict[int, Sink] = dict(zip(senders, sinks, strict=True))
            channel.send(streams, by_sender, lambda: shown and show(count_done()))
        received = channel.send_tables(metadata, senders)

        with communicator.together():
            check_complete(zip(senders, sinks, parts, strict=True))
            counts = zip(senders, parts, strict=True)
            arrived = [received[sender].reshape(count, _METADATA_WIDTH) for sender, count in counts]
            tables, keys = self._tables(arrived)
            if rows is None:
                lengths = [sink.extents()[:, 1] for sink in sinks]
                tables["lengths"] = np.concatenate([self._own[:0], *lengths])
            for name, table in tables.items():
                data = bytes_of(table.astype("<i8", copy=False))
                writer.create(name, len(data)).write(data, np.array([len(data)]), np.array([0]))
            return {
                "exchange": announcements[0]["exchange"],
                "rank": communicator.rank,
                "global_rank": communicator.global_rank,
                "ids": self._arguments.ids_digest,
                "fingerprint": fingerprint,
                "keys": keys_to_json(keys),
                "source_length": len(samples.source),
                "layout": None if rows is None else rows.layout,
                "parts": parts,
                "sizes": [each["size"] for each in announcements],
                "pool_latency": sum((each["pool_seconds"] for each in announcements), 0.0),
                "outcome": self._plan.outcome,
            }

    def _encoded_senders(self) -> dict[int, EncodedSender]:
        samples, arguments = self._samples, self._arguments
        is_declared = arguments.lineage.is_declared
        outgoing = Outgoing(samples.read, samples.draws(), is_declared, samples.blocks())
        leaving = dict(self._outgoing)
        staying = leaving.pop(self._communicator.rank, None)
        senders = encoded_senders(outgoing, leaving, arguments.store)
        if staying is not None:  # These are earlier arrivals, which lie in no block of the source.
            senders[self._communicator.rank] = EncodedSender(outgoing.encoded(staying))
        return senders

    def _identity(self) -> str | None:
        """Return the exchange's id on the first rank, and ``None`` elsewhere. A collective.

        Repeating an exchange gives the same id. It is made from a digest of each rank's part. A
        digest of a few values can be guessed, so only the first rank sees those digests, and they
        cover neither the ids, nor the mask, nor the clusters of the samples that stay.
        """
        arguments, plan, communicator = self._arguments, self._plan, self._communicator
        assert arguments.keys is not None
        earlier = [each._description.get("exchange") for each in arguments.lineage.results]
        settings = [
            earlier,
            keys_to_json(arguments.keys),
            arguments.seed,
            arguments.copy,
            len(plan.pool),
        ]
        own = digest_of(
            settings, arguments.lineage.origin, plan.moved, plan.codes[plan.moved[:, 0]]
        )
        rows = np.zeros((communicator.size, 2), "<i8")
        rows[0] = np.frombuffer(bytes.fromhex(own), "<i8")
        parts = [row.tobytes().hex() for row in communicator.swap_rows(rows)]
        return digest_of(parts) if communicator.rank == 0 else None

    def _fingerprint(self) -> Fingerprint | None:
        if self._arguments.store is None or self._arguments.ids_digest is not None:
            return None
        kept = self._samples.kept
        return fingerprint_of(self.source, kept[self._arguments.lineage.private[: len(kept)]])

    def _metadata(self, positions: IntArray) -> IntArray:
        origin = self._arguments.lineage.origin.take(positions, axis=0)
        return np.column_stack([origin, self._plan.codes[positions]])

    def _tables(self, arrived: list[IntArray]) -> tuple[dict[str, IntArray], Array]:
        """Return the result's tables, and the names of the clusters that occur in the result."""
        metadata = np.concatenate([self._metadata(self._own), *arrived])
        is_held = np.bincount(metadata[:, 2], minlength=len(self._plan.keys)) > 0
        tables = {
            "kept": self._samples.kept[self._own],
            "origin": metadata[:, :2],
            "clusters": (np.cumsum(is_held) - 1)[metadata[:, 2]],
            "pool": np.searchsorted(self._staying, self._plan.pool),
            "private": np.flatnonzero(self._arguments.lineage.private[self._staying]),
            "sent": self._plan.sent,
        }
        return tables, self._plan.keys[is_held]


def _samples_of(dataset: MapDataset[object]) -> EncodedSamples | RowSamples:
    if isinstance(dataset, ExchangedDataset):
        return dataset._samples
    everything = np.arange(len(dataset))
    if isinstance(dataset, ArrayDataset) and layout_of(dataset) is not None:
        return RowSamples(dataset, everything, {}, 0)
    return EncodedSamples(dataset, everything, {}, [], everything[:0])
