"""Collectives in which the ranks go on together or fail together."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._distributed.ranks import (
    Group,
    as_process_group,
    discover_ranks,
    has_process_group,
)

_ERROR_TYPES = (TypeError, ValueError, OSError, MemoryError, RuntimeError)
_SHORT_TEXT = 504


class LostContactError(RuntimeError):
    """The group is of no further use."""


class Communicator:
    """The members of a process group, or this process alone if there is none."""

    def __init__(self, group: Group, caller: str) -> None:
        """``caller`` is the public call that errors name."""
        self._group, self._caller = as_process_group(group), caller
        self.rank, self.global_rank, self.size = 0, 0, 1
        self._is_grouped = has_process_group()
        if self._is_grouped:
            self.rank, self.global_rank = dist.get_rank(self._group), dist.get_rank()
            self.size = dist.get_world_size(self._group)
            # `get_backend` says "undefined" where no backend was named.
            self._takes_cpu = "cpu:" in dist.get_backend_config(self._group)
        elif discover_ranks().world_size > 1:
            raise ValueError(
                f"{caller} needs a process group to reach the other ranks; call "
                "torch.distributed.init_process_group first"
            )

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's ``value``, which JSON must be able to carry."""
        if not self._is_grouped:
            return [value]
        # Most values fit behind their length, which saves the second collective.
        text = json.dumps(value).encode()
        head = len(text).to_bytes(8, "little") + text[:_SHORT_TEXT].ljust(_SHORT_TEXT)
        heads = self._gather_bytes(head)
        longest = max(int.from_bytes(head[:8], "little") for head in heads)
        if longest <= _SHORT_TEXT:
            return [json.loads(head[8:]) for head in heads]
        return [json.loads(each) for each in self._gather_bytes(text.ljust(longest))]

    @contextmanager
    def all_to_all(
        self, inbox: Array, outbox: Array, in_sizes: list[int], out_sizes: list[int]
    ) -> Iterator[None]:
        """Send the ranks consecutive runs of ``outbox``, and fill ``inbox``, while a block runs."""
        if not self._is_grouped:
            inbox[:] = outbox
            yield
            return
        device, target = self._device(), torch.from_numpy(inbox)
        received = target if device.type == "cpu" else torch.empty_like(target, device=device)
        source = torch.from_numpy(outbox).to(device)
        with self._explaining_lost_contact():
            work: Any = dist.all_to_all_single(
                received, source, in_sizes, out_sizes, group=self._group, async_op=True
            )
            yield
            work.wait()
        if received is not target:
            target.copy_(received)

    def swap_rows(self, rows: IntArray) -> IntArray:
        """Send each rank its row, and return the row that each sent."""
        received = np.empty_like(rows)
        with self.all_to_all(received, rows, [1] * self.size, [1] * self.size):
            return received

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that has no collective in it. If it raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.raise_together(error)
        else:
            self.raise_together(None)

    def raise_together(self, error: Exception | None) -> None:
        """Raise if any rank passes an error: the same type on all, so that all handle it alike."""
        flags = self.swap_rows(np.full(self.size, error is not None, np.int64))
        failed = np.flatnonzero(flags).tolist()
        if not failed:
            return
        reports = self.gather(None if error is None else _report(error))
        kind, errno, message = reports[failed[0]]
        if any(report != reports[0] for report in reports):
            message = f"on rank {failed[0]}: {message}"
            if len(failed) > 1:
                message += f" (ranks {failed} failed)"
        raise (OSError(errno, message) if errno else _ERROR_TYPES[kind](message)) from error

    def _gather_bytes(self, mine: bytes) -> list[bytes]:
        source = torch.frombuffer(bytearray(mine), dtype=torch.uint8).to(self._device())
        parts = [torch.empty_like(source, device=source.device) for _ in range(self.size)]
        with self._explaining_lost_contact():
            dist.all_gather(parts, source, group=self._group)
        return [part.cpu().numpy().tobytes() for part in parts]

    def _device(self) -> torch.device:
        """Return where tensors must be for a collective: the CPU if the group can use it."""
        if self._takes_cpu:
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    @contextmanager
    def _explaining_lost_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise LostContactError(
                f"{self._caller} lost contact with a rank that has died, has timed out or never "
                f"made the call; the dataset is as it was: {error}"
            ) from error


def _report(error: Exception) -> list[Any]:
    if isinstance(error, OSError) and error.errno:
        return [None, error.errno, str(error).removeprefix(f"[Errno {error.errno}] ")]
    for kind, error_type in enumerate(_ERROR_TYPES):
        if isinstance(error, error_type):
            return [kind, None, str(error)]
    return [_ERROR_TYPES.index(RuntimeError), None, repr(error)]


def describe_disagreement(settings_by_rank: list[dict[str, Any]]) -> str | None:
    """Say which settings differ between ranks, or return ``None`` if all agree."""
    first = settings_by_rank[0]
    differences = []
    for name in dict.fromkeys(name for settings in settings_by_rank for name in settings):
        for rank, settings in enumerate(settings_by_rank):
            if settings.get(name) != first.get(name):
                differences.append(
                    f"{name} is {first.get(name)!r} on rank 0 but {settings.get(name)!r} "
                    f"on rank {rank}"
                )
                break
    return "; ".join(differences) or None
