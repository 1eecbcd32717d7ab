"""Collectives in which the ranks go on together or fail together."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._distributed.devices import device_and_backend, refuse_shared_gpus
from torchfedshard._distributed.ranks import (
    Group,
    as_process_group,
    discover_ranks,
    has_process_group,
)

_ERROR_TYPES = (TypeError, ValueError, OSError, MemoryError, RuntimeError)
_SHORT_TEXT = 504
"""How many bytes of a gathered value travel with its length, in the first collective."""
_CONNECTING_SECONDS = 120
_OWN_GROUPS: dict[str, Any] = {}
"""The group of each open ``SideCommunicator``, by name.

They are kept here so that a forked worker never collects one as garbage. It would wait for the
group's threads, which do not exist after a fork.
"""


class LostContactError(RuntimeError):
    """A collective failed because a rank did not answer. The group cannot be used again."""


class Communicator:
    """The members of a process group, or this process alone if there is none."""

    def __init__(self, group: Group, caller: str) -> None:
        """``caller`` is the public call that errors name."""
        self._group, self._caller = as_process_group(group), caller
        self.rank, self.global_rank, self.size = 0, 0, 1
        self._is_grouped = has_process_group()
        self._device, self._backend = torch.device("cpu"), "gloo"
        if self._is_grouped:
            self.rank, self.global_rank = dist.get_rank(self._group), dist.get_rank()
            self.size = dist.get_world_size(self._group)
            self._device, self._backend = device_and_backend(self._group)
        elif discover_ranks().world_size > 1:
            raise ValueError(
                f"{caller} needs a process group to reach the other ranks; call "
                "torch.distributed.init_process_group first"
            )

    def gather(self, value: object) -> list[Any]:
        """Return every rank's ``value``, which JSON must be able to carry."""
        if not self._is_grouped:
            return [value]
        # Short values are sent together with their length. Longer ones need a second collective.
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
        """Send each rank its part of ``outbox``, while the body of the ``with`` statement runs.

        Afterwards, ``inbox`` holds the part that each rank has sent. In both arrays the parts lie
        in the order of the ranks, and the sizes count their rows.
        """
        if not self._is_grouped:
            inbox[:] = outbox
            yield
            return
        source, target = self._staged(torch.from_numpy(outbox)), torch.from_numpy(inbox)
        received = target if source.is_cpu else torch.empty_like(target, device=source.device)
        with self._explaining_lost_contact():
            work = self._start_all_to_all(received, source, in_sizes, out_sizes)
        yield
        with self._explaining_lost_contact():
            work.wait()
            if received is not target:  # On a GPU, `wait` returns at once, and this copy waits.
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
        """Raise on all ranks if any passes an error. All raise one type, to handle it alike.

        Only the error's type and errno are sent, since its text may quote private data.
        """
        codes = self.swap_rows(np.full(self.size, _code_of(error), np.int64))
        failed = np.flatnonzero(codes).tolist()
        if not failed:
            return
        code = int(codes[failed[0]])
        kind = OSError if code < 0 else _ERROR_TYPES[code - 1]
        if error is None:
            cause = os.strerror(-code) if code < 0 else kind.__name__
            message = (
                f"on rank {failed[0]}: {cause} in {self._caller}; see that rank's log. Messages "
                "are not sent between ranks, because they may hold private data"
            )
        else:
            message = _text_of(error)
            if len(failed) < self.size:
                message = f"on rank {self.rank}: {message}"
        if 1 < len(failed) < self.size:
            message += f" (ranks {failed} failed)"
        raise (OSError(-code, message) if code < 0 else kind(message)) from error

    def _process_group(self) -> Any:
        return self._group or dist.group.WORLD

    def _start_all_to_all(self, *arguments: Any) -> Any:
        return dist.all_to_all_single(*arguments, group=self._group, async_op=True)  # type: ignore[misc]

    def _all_gather(self, parts: list[torch.Tensor], source: torch.Tensor) -> None:
        dist.all_gather(parts, source, group=self._group)

    def _gather_bytes(self, mine: bytes) -> list[bytes]:
        source = self._staged(torch.frombuffer(bytearray(mine), dtype=torch.uint8))
        parts = [torch.empty_like(source, device=source.device) for _ in range(self.size)]
        with self._explaining_lost_contact():
            self._all_gather(parts, source)
            return [part.cpu().numpy().tobytes() for part in parts]

    def _staged(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return ``tensor`` on the device from which the group's backend can send it."""
        if self._backend == "nccl" and self.size > 1:
            with self._explaining_lost_contact():
                refuse_shared_gpus(self._process_group(), self._device, self._caller)
        return tensor.to(self._device)

    @contextmanager
    def _explaining_lost_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            lost = [f"rank {rank}" for rank in range(self.size) if self._is_cut_off(rank)]
            raise LostContactError(
                f"{self._caller} lost contact with {' and '.join(lost) or 'a rank'}, after a rank "
                f"died, timed out or never made the call; the dataset is unchanged: {error}"
            ) from error

    def _is_cut_off(self, rank: int) -> bool:
        """Return whether gloo has lost its connection to ``rank``. Other backends cannot tell.

        gloo's errors do not name the rank. But starting to receive from a rank fails at once if
        the connection is closed.
        """
        if self._backend != "gloo" or rank == self.rank:
            return False
        try:
            self._process_group().recv([torch.empty(1, device="cpu")], rank, 0)
        except RuntimeError:
            return True
        return False


class SideCommunicator(Communicator):
    """The same ranks in a gloo group of their own, which a background thread can use.

    Its collectives cannot get mixed up with those of the training loop. It does not come from
    ``new_group``, which all ranks of the job would have to call, even those outside the group.
    """

    def __init__(self, main: Communicator, timeout: float) -> None:
        """Connect the ranks of ``main``, which must all call this. ``timeout`` is in seconds."""
        super().__init__(main._group, main._caller)
        self._group, self._device, self._backend = None, torch.device("cpu"), "gloo"
        self._name = main.gather(f"torchfedshard-{secrets.token_hex(16)}")[0]
        try:
            with main.together():
                if self._is_grouped:
                    self._connect(main._process_group().get_group_store(), timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the group's threads and connections."""
        _OWN_GROUPS.pop(self._name, None)

    def _connect(self, store: Any, timeout: float) -> None:
        store = dist.PrefixStore(self._name, store)  # type: ignore[attr-defined]
        # All ranks have just met in a collective, so connecting needs no long timeout.
        limit = timedelta(seconds=min(timeout, _CONNECTING_SECONDS))
        try:
            _OWN_GROUPS[self._name] = dist.ProcessGroupGloo(store, self.rank, self.size, limit)
        except RuntimeError as error:
            raise RuntimeError(
                f"{self._caller} cannot connect the ranks over gloo; on each node, set "
                f"GLOO_SOCKET_IFNAME to the network interface that reaches the others: {error}"
            ) from error
        self._process_group().set_timeout(timedelta(seconds=timeout))

    def _process_group(self) -> Any:
        return _OWN_GROUPS[self._name]

    def _start_all_to_all(self, *arguments: object) -> Any:
        return self._process_group().alltoall_base(*arguments)

    def _all_gather(self, parts: list[torch.Tensor], source: torch.Tensor) -> None:
        self._process_group().allgather([parts], [source]).wait()


def _code_of(error: Exception | None) -> int:
    """Return 0 for no error, minus its errno if it has one, or else its type's place from 1."""
    if error is None:
        return 0
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return -error.errno
    kind = next((each for each in _ERROR_TYPES if isinstance(error, each)), RuntimeError)
    return 1 + _ERROR_TYPES.index(kind)


def _text_of(error: Exception) -> str:
    if isinstance(error, OSError):
        return str(error).removeprefix(f"[Errno {error.errno}] ")
    return str(error) if isinstance(error, _ERROR_TYPES) else repr(error)


def describe_disagreement(settings_by_rank: list[dict[str, object]]) -> str | None:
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
