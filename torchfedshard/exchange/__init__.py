"""Which samples move between clients."""

from torchfedshard.exchange._exchange import Exchange

__all__ = ["Exchange"]
