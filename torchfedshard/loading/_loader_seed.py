"""Where a loader's seed comes from, and what a loaded state does to it."""

from typing import NamedTuple

import torch


class LoaderSeed(NamedTuple):
    """The seed of a loader's random transforms."""

    value: int
    is_chosen: bool
    """Whether the user has chosen it, with the ``seed`` of the loader or of a client's schedule."""
    is_saved: bool
    """Whether states hold it. They cannot hold a seed that each of several ranks has drawn."""

    @classmethod
    def chosen(cls, value: int) -> "LoaderSeed":
        return cls(value, is_chosen=True, is_saved=True)

    @classmethod
    def drawn(cls, generator: torch.Generator | None, *, reads_alone: bool) -> "LoaderSeed":
        """Draw once from ``generator``, or else from torch's, as a stock loader does."""
        device = "cpu" if generator is None else generator.device
        value = torch.empty((), dtype=torch.int64, device=device).random_(generator=generator)
        return cls(int(value), is_chosen=False, is_saved=reads_alone)

    @property
    def saved(self) -> int | None:
        """What a state holds."""
        return self.value if self.is_saved else None

    def after_load(self, saved: int | None) -> "LoaderSeed":
        """Return the seed with which to go on from a state that holds ``saved``."""
        if saved is None:
            return self
        if not self.is_chosen:
            return LoaderSeed(saved, is_chosen=False, is_saved=True)
        if saved != self.value:
            raise ValueError(
                f"state is from a loader with another seed: seed was {saved} and is now "
                f"{self.value}. Pass seed={saved}, or start from set_epoch without this state"
            )
        return self
