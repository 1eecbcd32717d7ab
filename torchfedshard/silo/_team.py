"""The ranks of one exchange, which go on together or fail together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torchfedshard._core.arrays import Array, IntArray
from torchfedshard._ranks import collective_device, discover_ranks, gather_json, has_process_group

_ERROR_TYPES = (TypeError, ValueError, OSError, MemoryError, RuntimeError)


class Team:
    """The members of a process group, or this process alone if there is none."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group = group
        self.rank, self.global_rank, self.size = 0, 0, 1
        self._is_grouped = has_process_group()
        if self._is_grouped:
            self._check_membership(group)
            self.rank, self.global_rank = dist.get_rank(group), dist.get_rank()
            self.size = dist.get_world_size(group)
        elif group is not None or discover_ranks().world_size > 1:
            raise ValueError(
                "exchange_samples needs a process group to reach the other ranks; call "
                "torch.distributed.init_process_group first"
            )

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's ``value``, which JSON must be able to carry."""
        if not self._is_grouped:
            return [value]
        with _explaining_lost_contact():
            return gather_json(value, self._group)

    @contextmanager
    def all_to_all(
        self, inbox: Array, outbox: Array, in_sizes: list[int], out_sizes: list[int]
    ) -> Iterator[None]:
        """Send the ranks consecutive runs of ``outbox``, and fill ``inbox``, while a block runs."""
        if not self._is_grouped:
            inbox[:] = outbox
            yield
            return
        device, target = collective_device(self._group), torch.from_numpy(inbox)
        landing = target if device.type == "cpu" else torch.empty_like(target, device=device)
        source = torch.from_numpy(outbox).to(device)
        with _explaining_lost_contact():
            work: Any = dist.all_to_all_single(
                landing, source, in_sizes, out_sizes, group=self._group, async_op=True
            )
            yield
            work.wait()
        if landing is not target:
            target.copy_(landing)

    def tell(self, rows: IntArray) -> IntArray:
        """Send each rank its row, and return the row that each sent."""
        heard = np.empty_like(rows)
        with self.all_to_all(heard, rows, [1] * self.size, [1] * self.size):
            return heard

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that has no collective in it. If it raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.settle(error)
        else:
            self.settle(None)

    def settle(self, error: Exception | None) -> None:
        """Raise if any rank passes an error: the same type on all, so that all handle it alike."""
        failed = np.flatnonzero(self.tell(np.full(self.size, error is not None, np.int64))).tolist()
        if not failed:
            return
        reports = self.gather(None if error is None else _report(error))
        kind, errno, message = reports[failed[0]]
        if any(report != reports[0] for report in reports):
            message = f"on rank {failed[0]}: {message}"
            if len(failed) > 1:
                message += f" (ranks {failed} failed)"
        raise (OSError(errno, message) if errno else _ERROR_TYPES[kind](message)) from error

    @staticmethod
    def _check_membership(group: Any) -> None:
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(
                f"rank {dist.get_rank()} is not in group; call exchange_samples on its members only"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group, as new_group returns, not {group!r}")


def _report(error: Exception) -> list[Any]:
    if isinstance(error, OSError) and error.errno:
        return [None, error.errno, str(error).removeprefix(f"[Errno {error.errno}] ")]
    for kind, error_type in enumerate(_ERROR_TYPES):
        if isinstance(error, error_type):
            return [kind, None, str(error)]
    return [_ERROR_TYPES.index(RuntimeError), None, repr(error)]


@contextmanager
def _explaining_lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "exchange_samples lost contact with a rank that has died, has timed out or never made "
            f"the call; the dataset is as it was: {error}"
        ) from error
