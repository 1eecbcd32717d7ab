"""In what order a rank reads."""

from torchfedshard.sampling._sampler import DistributedShardSampler
from torchfedshard.sampling._schedule import ClientSchedule, ClientTurn

__all__ = ["ClientSchedule", "ClientTurn", "DistributedShardSampler"]
