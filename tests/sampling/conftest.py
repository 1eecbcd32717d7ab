import pytest

import torchfedshard as tfs


@pytest.fixture
def samplers():
    """Build the samplers of all ranks, at one epoch."""

    def build(dataset, ranks, epoch=None, **options):
        built = [tfs.DistributedShardSampler(dataset, ranks, r, **options) for r in range(ranks)]
        if epoch is not None:
            for sampler in built:
                sampler.set_epoch(epoch)
        return built

    return build


@pytest.fixture
def read(samplers):
    """Return each rank's epoch, having checked that its length was announced."""

    def epochs(dataset, ranks, epoch=None, **options):
        built = samplers(dataset, ranks, epoch, **options)
        shards = [list(sampler) for sampler in built]
        assert [len(shard) for shard in shards] == [len(s) for s in built]
        assert [len(shard) for shard in shards] == [s.num_samples for s in built]
        return shards

    return epochs
