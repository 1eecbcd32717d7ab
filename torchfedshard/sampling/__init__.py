"""In what order a rank reads, and in which batches."""

from torchfedshard.sampling._sampler import DistributedShardSampler
from torchfedshard.sampling._schedule import ClientSchedule, ClientTurn
from torchfedshard.sampling._stacking import CohortStep
from torchfedshard.sampling._token_sampler import TokenBatchSampler

__all__ = [
    "ClientSchedule",
    "ClientTurn",
    "CohortStep",
    "DistributedShardSampler",
    "TokenBatchSampler",
]
