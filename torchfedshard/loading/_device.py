"""Moves batches to a device. On CUDA, the copies run at the same time as the training step."""

import copy
import dataclasses
import reprlib
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, Protocol, cast

import torch

from torchfedshard.datasets._arrays.tree import parts_of, refilled

Device = torch.device | str | int | None

_MAX_WAITING_COPIES = 2
"""How many copies the loop may have received beyond the one that the GPU is working on."""


class _Movable(Protocol):
    """A tensor, or an object that moves its own tensors, such as a graph of PyG."""

    def to(self, device: torch.device, /) -> object: ...


def as_device(device: Device) -> torch.device | None:
    """Check a ``device`` argument, without starting to use the device."""
    if device is None:
        return None
    try:
        parsed = torch.device(device)
    except (TypeError, RuntimeError) as error:
        kind = ValueError if isinstance(error, RuntimeError) else TypeError
        raise kind(
            f"device must be a torch device such as 'cpu' or 'cuda:0', not {reprlib.repr(device)}"
        ) from error
    if parsed.type == "cuda" and (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device is {parsed}, but torch finds {count} CUDA devices; name one that is there, or "
            "leave device out"
        )
    return parsed


class _Sent(NamedTuple):
    """A batch on the device. On CUDA, its copies may still be running."""

    batch: object
    in_flight: list[torch.Tensor]
    """The batch's tensors that the copy stream is writing."""
    arrival: torch.cuda.Event | None
    """Happens when the last of those tensors is complete."""
    was_on_host: bool
    """Whether all of the batch's tensors were in the host's memory when it was read."""


class OnDevice(Iterator[Any]):
    """Yields ``batches`` on ``device``.

    With ``ahead``, the copy of the next batch starts before the current batch is yielded. The fast
    path passes whole chunks as ``batches``, and cuts them into batches on the device.
    """

    def __init__(self, batches: Iterator[object], device: torch.device, *, ahead: bool) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._batches, self._device, self._ahead = batches, device, ahead
        self._next: _Sent | Exception | None = None
        self._receipts: deque[torch.cuda.Event] = deque()
        """For each recent batch, an event that happens when the GPU gets to that batch."""

    def __next__(self) -> Any:
        if self._next is None:
            self._next = self._send()
        if isinstance(self._next, Exception):
            try:
                raise self._next
            finally:
                self._next = None  # The traceback would keep this iterator and the workers alive.
        batch = self._receive(self._next)
        # A GPU tensor from a worker is valid only while that worker lives, and reading past the
        # last batch ends the workers.
        reads_ahead = self._ahead and self._next.was_on_host
        try:
            self._next = self._send() if reads_ahead else None
        except Exception as error:  # It is raised when the loop asks for the batch that failed.
            self._next = error
        return batch

    def _send(self) -> _Sent:
        """Read the next batch, and start to copy it."""
        device, was_on_host = self._device, True
        in_flight: list[torch.Tensor] = []

        def move(value: _Movable) -> object:
            nonlocal was_on_host
            if isinstance(value, torch.Tensor) and not value.is_cpu:
                was_on_host = False
            if device.type != "cuda" or not _can_be_pinned(value):
                return value.to(device)
            # Leaving the stream selects the previous stream's GPU, and makes a context there. So
            # our GPU is selected first, in case the script has not called `set_device`.
            with torch.cuda.device(device), torch.cuda.stream(_copy_stream(device)):
                # torch does not reuse pinned memory until the copies from it have ended.
                copied = _pinned(cast(torch.Tensor, value)).to(device, non_blocking=True)
            in_flight.append(copied)
            return copied

        batch = _map_movables(move, next(self._batches))
        arrival = _copy_stream(device).record_event() if in_flight else None
        return _Sent(batch, in_flight, arrival, was_on_host)

    def _receive(self, sent: _Sent) -> object:
        """Make the work that the loop queues from now on wait for the batch's copies."""
        if sent.arrival is None:
            return sent.batch
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(sent.arrival)
        for tensor in sent.in_flight:
            # Without this, a later copy could reuse the tensor's memory while a step reads it.
            tensor.record_stream(stream)
        # A batch now keeps its memory until the GPU has finished with it. A loop that only queues
        # work would fill the GPU with batches, so it waits here when it is too far ahead.
        self._receipts.append(stream.record_event())
        if len(self._receipts) > _MAX_WAITING_COPIES:
            self._receipts.popleft().synchronize()
        return sent.batch


@dataclasses.dataclass
class BatchToPin:
    """What a worker sends in place of a batch that is bound for the GPU ``device``.

    torch's pinning thread calls ``pin_memory``, and passes on the result. Given the batch itself,
    that thread would raise for an expanded tensor, and would make a context on GPU 0.
    """

    batch: object
    device: torch.device

    def pin_memory(self) -> object:
        """Return the batch, with the tensors that ``OnDevice`` copies in pinned memory."""

        def pin(value: _Movable) -> object:
            return _pinned(cast(torch.Tensor, value)) if _can_be_pinned(value) else value

        with torch.cuda.device(self.device):
            return _map_movables(pin, self.batch)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a device's copy stream. All loaders share it, since torch pools memory by stream."""
    return torch.cuda.Stream(device)


def _can_be_pinned(value: object) -> bool:
    """Return whether ``value`` is an ordinary dense tensor on the host, without a gradient."""
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    return not (value.requires_grad or value.is_nested or value.is_quantized)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    # Pinning keeps the strides, and torch refuses to write to elements that share their memory.
    is_expanded = 0 in tensor.stride()
    return (tensor.contiguous() if is_expanded else tensor).pin_memory()


def _map_movables(function: Callable[[_Movable], object], value: object) -> object:
    """Apply ``function`` to each tensor, and each object with a ``to`` method, in a batch."""
    if callable(getattr(type(value), "to", None)) and not isinstance(value, dict | UserDict):
        return function(cast(_Movable, value))
    if (parts := parts_of(value)) is not None:
        return refilled(value, [_map_movables(function, part) for part in parts])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            mapped = _map_movables(function, getattr(value, field.name))
            object.__setattr__(value, field.name, mapped)  # The dataclass may be frozen.
    return value
