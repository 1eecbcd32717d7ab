"""The calls of ``set_epoch`` and ``load_state_dict``, as a cursor receives them."""

from dataclasses import dataclass

from torchfedshard.sampling._positions.rules import Point


@dataclass(frozen=True, eq=False)
class EpochCall:
    """One call of ``set_epoch``. Two calls with the same number are not equal."""

    number: int
    on_loader: bool = False
    """Whether the user called the loader's ``set_epoch``, and not the sampler's."""
    is_count: bool = False
    """Whether the sampler has been given exactly 0, 1, 2, ..., as Fabric does."""


class SamplerCalls:
    """A sampler's latest ``set_epoch`` and latest load, which its loaders read when they need to.

    So the sampler does not have to know its loaders.
    """

    def __init__(self) -> None:
        self.count = 0
        """How many calls there have been."""
        self._latest: dict[type, tuple[int, EpochCall | Point]] = {}

    def add(self, call: EpochCall | Point) -> None:
        """Record a call of ``set_epoch``, or the point that was loaded."""
        self.count += 1
        self._latest[type(call)] = self.count, call

    def since(self, count: int) -> list[EpochCall | Point]:
        """Return the calls that came after the first ``count``, in their order."""
        return [call for number, call in sorted(self._latest.values()) if number > count]
