"""FedAvg with 100 clients, 10 a round, on any number of ranks. All give the same model.

torchrun --standalone --nproc-per-node 2 examples/simulate.py
"""

import argparse

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset

import torchfedshard as tfs

LOCAL_EPOCHS = 2


def train_client(
    model: nn.Module, dataset: TensorDataset, sampler: tfs.DistributedShardSampler
) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for epoch in range(LOCAL_EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(dataset, batch_size=8, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--clients-per-round", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="a file for the final model")
    args = parser.parse_args()
    dist.init_process_group("gloo")

    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    dataset = TensorDataset(images, labels)
    shards = tfs.partition.dirichlet(labels, args.clients, alpha=0.5, min_size=5, seed=args.seed)
    train_shards, test_shards = shards.split(0.2, seed=args.seed)
    schedule = tfs.ClientSchedule(train_shards, args.clients_per_round, seed=args.seed)
    test = torch.cat([torch.tensor(indices) for indices in test_shards])

    torch.manual_seed(args.seed)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    weights = parameters_to_vector(model.parameters()).detach()
    for number in range(args.rounds):
        # Summed in doubles, so that it hardly matters which rank adds which client.
        average = torch.zeros_like(weights, dtype=torch.float64)
        for turn in schedule.round(number):
            vector_to_parameters(weights.clone(), model.parameters())
            train_client(model, dataset, turn.sampler)
            average += turn.weight * parameters_to_vector(model.parameters()).detach().double()
        dist.all_reduce(average)
        weights = average.float()
        if dist.get_rank() == 0 and (number + 1) % 10 == 0:
            print(f"round {number + 1}/{args.rounds}: clients {schedule.cohort(number).tolist()}")

    if dist.get_rank() == 0:
        vector_to_parameters(weights, model.parameters())
        if args.save:
            torch.save(model.state_dict(), args.save)
        print(f"test accuracy {(model(images[test]).argmax(1) == labels[test]).float().mean():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
