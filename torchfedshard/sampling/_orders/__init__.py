"""Stage 2: which sample stands at each position of an epoch. Each order has one file."""

from torchfedshard.sampling._orders.balanced import BalancedOrder
from torchfedshard.sampling._orders.base import Order
from torchfedshard.sampling._orders.blocks import BlockOrder
from torchfedshard.sampling._orders.libraries import MindSporeOrder, TorchOrder
from torchfedshard.sampling._orders.mixture import MixtureOrder
from torchfedshard.sampling._orders.sized import SizedOrder
from torchfedshard.sampling._orders.weighted import WeightedOrder

ORDERS: tuple[type[Order], ...] = (
    BlockOrder,
    WeightedOrder,
    MixtureOrder,
    BalancedOrder,
    SizedOrder,
    TorchOrder,
    MindSporeOrder,
    Order,
)
"""A sampler takes the first that its keywords ask for."""
