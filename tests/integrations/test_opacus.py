"""Opacus builds its own loader, without the sampler. An audit shows it, and a Subset mends it."""

import re

import pytest
import torch
from torch.utils.data import TensorDataset

import torchfedshard as tfs

opacus = pytest.importorskip("opacus")

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG turned off")

PARTITION = tfs.Partition.from_indices([range(100), range(100, 400)])


@pytest.fixture
def job():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 2)
        dataset = tfs.AuditedDataset(TensorDataset(torch.zeros(400, 1), torch.zeros(400)))
        yield {
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters()),
            "train_set": dataset,
        }


def audit_epoch(loader, dataset):
    dataset.reset()
    num_read = sum(len(inputs) for inputs, _ in loader)
    return num_read, dataset.report(PARTITION[0]).foreign


@pytest.mark.parametrize("poisson_sampling", [True, False])
def test_an_audit_shows_whether_make_private_reads_other_clients(job, poisson_sampling):
    dataset = job["train_set"]
    sampler = tfs.DistributedShardSampler(dataset, 2, 0, partition=PARTITION, tail="uneven")
    loader = tfs.ShardLoader(dataset, 20, sampler=sampler)
    assert audit_epoch(loader, dataset) == (100, 0)

    loader.set_epoch(1)
    *_, private = opacus.PrivacyEngine().make_private(
        module=job["model"],
        optimizer=job["optimizer"],
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=poisson_sampling,
    )
    num_read, foreign = audit_epoch(private, dataset)
    assert foreign > num_read / 2 if poisson_sampling else foreign == 0


def test_the_manuals_recipe_keeps_to_the_client(job, repository):
    section = (repository / "docs/frameworks.md").read_text().split("## Calls that discard")[1]
    job |= {"partition": PARTITION, "client": 0, "batch_size": 20}
    exec(re.search(r"```python\n(.*?)```", section, flags=re.DOTALL)[1], job)
    num_read, foreign = audit_epoch(job["loader"], job["train_set"])
    assert (num_read > 50, foreign, job["loader"].sample_rate) == (True, 0, 20 / 100)
