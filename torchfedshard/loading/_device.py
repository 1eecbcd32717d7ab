"""Moves batches to a device. On CUDA the copies run beside the training step."""

import copy
import dataclasses
import reprlib
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from torchfedshard.datasets._arrays.tree import parts_of, refilled

Device = torch.device | str | int | None

_MAX_QUEUED_STEPS = 2


def as_device(device: Device) -> torch.device | None:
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
    batch: object
    in_flight: list[torch.Tensor]
    """The batch's tensors that the copy stream is writing."""
    arrival: torch.cuda.Event | None


class OnDevice(Iterator[Any]):
    """Yields ``batches`` on ``device``. With ``ahead``, the next is sent before each is yielded."""

    def __init__(self, batches: Iterator[object], device: torch.device, *, ahead: bool) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._batches, self._device, self._ahead = batches, device, ahead
        self._next: _Sent | Exception | None = None
        self._steps: deque[torch.cuda.Event] = deque()

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __next__(self) -> Any:
        if self._next is None:
            self._next = self._send()
        if isinstance(self._next, Exception):
            try:
                raise self._next
            finally:
                self._next = None  # The traceback would keep this iterator and the workers alive.
        sent = self._next
        batch = self._receive(sent)
        try:
            self._next = self._send() if self._ahead else None
        except Exception as error:  # It is raised when its batch is asked for.
            self._next = error
        return batch

    def _send(self) -> _Sent:
        device, in_flight = self._device, []

        def move(value: Any) -> object:
            if device.type != "cuda" or not _is_plain_host_tensor(value):
                return value.to(device)
            # torch does not reuse pinned memory until the copies from it have ended.
            pinned = value.pin_memory()
            with torch.cuda.stream(_copy_stream(device)):
                in_flight.append(pinned.to(device, non_blocking=True))
            return in_flight[-1]

        batch = _moved(next(self._batches), move)
        return _Sent(batch, in_flight, _copy_stream(device).record_event() if in_flight else None)

    def _receive(self, sent: _Sent) -> object:
        if sent.arrival is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(sent.arrival)
            for tensor in sent.in_flight:
                # Otherwise a later copy could reuse its memory while this stream still reads it.
                tensor.record_stream(stream)
            # Each queued step thus keeps its batch's memory, so the host must not run far ahead.
            self._steps.append(stream.record_event())
            if len(self._steps) > _MAX_QUEUED_STEPS:
                self._steps.popleft().synchronize()
        return sent.batch


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one copy stream. Memory that a stream frees serves only that stream."""
    return torch.cuda.Stream(device)


def _is_plain_host_tensor(value: object) -> bool:
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    # An expanded tensor cannot be pinned, since its elements overlap.
    return not (value.requires_grad or value.is_nested or value.is_quantized or 0 in value.stride())


def _moved(value: Any, move: Callable[[object], object]) -> object:
    """Apply ``move`` to each tensor, and each object with a ``to`` method, in a nested batch."""
    if callable(getattr(type(value), "to", None)) and not isinstance(value, dict | UserDict):
        return move(value)
    if (parts := parts_of(value)) is not None:
        return refilled(value, [_moved(part, move) for part in parts])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):  # The dataclass may be frozen.
            object.__setattr__(value, field.name, _moved(getattr(value, field.name), move))
    return value
