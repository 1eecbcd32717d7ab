"""Stage 2: which sample stands at each position of an epoch. Each order has one file."""

from torchfedshard.sampling._orders.balanced import BalancedOrder
from torchfedshard.sampling._orders.base import Order
from torchfedshard.sampling._orders.libraries import MindSporeOrder, TorchOrder

ORDERS: tuple[type[Order], ...] = (BalancedOrder, TorchOrder, MindSporeOrder, Order)
"""A sampler takes the first that its keywords ask for."""
