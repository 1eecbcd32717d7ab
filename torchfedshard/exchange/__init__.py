"""Which samples move between clients."""

from torchfedshard.exchange._exchange import Exchange
from torchfedshard.exchange._planner.plan import plan_exchange

__all__ = ["Exchange", "plan_exchange"]
