"""Train a tiny language model from two sources of Parquet files, under a budget of tokens.

    torchrun --standalone --nproc-per-node=2 examples/language_model.py --steps 100
    torchrun --standalone --nproc-per-node=3 examples/language_model.py --steps 300

The second job goes on from the checkpoint of the first, which also writes the files. Each byte of a
text is a token. Training counts steps, and passes from one epoch to the next without a pause.
"""

import argparse
import random
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.distributed.nn  # See "aborts as it exits" in docs/troubleshooting.md.
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset

import torchfedshard as tfs

PADDING = 0


def write_corpus(folder: Path) -> None:
    """Write many texts that count upwards, and a few short sums, in two files each."""
    draw = random.Random(0).randrange
    runs = [range(start := draw(100), start + 2 + draw(30)) for _ in range(2_000)]
    counting = [" ".join(map(str, run)) + "." for run in runs]
    sums = [f"{a}+{b}={a + b}." for a in range(10) for b in range(10)]
    partial = folder.with_name(folder.name + ".partial")
    partial.mkdir(parents=True, exist_ok=True)
    for name, texts in {"counting": counting, "sums": sums}.items():
        for part in range(2):
            tokens = [list(text.encode()) for text in texts[part::2]]
            table = pa.table({"tokens": tokens, "length": list(map(len, tokens))})
            pq.write_table(table, partial / f"{name}-{part}.parquet", row_group_size=50)
    partial.rename(folder)


def open_sources(folder: Path) -> list[tfs.FileDataset]:
    """A URL such as s3://corpus/sums-*.parquet would do as well."""
    globs = [folder / "counting-*.parquet", folder / "sums-*.parquet"]
    return [tfs.FileDataset(files, columns=["tokens"]) for files in globs]


def pad(samples: list[dict[str, Any]]) -> Tensor:
    texts = [sample["tokens"] for sample in samples]
    return pad_sequence(texts, batch_first=True, padding_value=PADDING)


class LanguageModel(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(128, width)
        self.recur = nn.GRU(width, width, batch_first=True)
        self.predict = nn.Linear(width, 128)

    def forward(self, texts: Tensor) -> Tensor:
        """Return the sum of the losses of all next tokens."""
        logits = self.predict(self.recur(self.embed(texts[:, :-1]))[0])
        return nn.functional.cross_entropy(
            logits.flatten(0, 1), texts[:, 1:].flatten(), ignore_index=PADDING, reduction="sum"
        )


def backward(model: DistributedDataParallel, texts: Tensor) -> float:
    """Compute the gradient of the mean loss of the step's tokens on all ranks, and return that."""
    loss = model(texts)
    totals = torch.stack([loss.detach(), (texts[:, 1:] != PADDING).sum()])
    dist.all_reduce(totals)
    total_loss, total_tokens = totals.tolist()
    # Batches differ in size, so a mean on each rank would favour the tokens of small ones. DDP
    # divides the summed gradients by the number of ranks, which the factor undoes.
    (loss * dist.get_world_size() / total_tokens).backward()
    return total_loss / total_tokens


def train(corpus: Path, checkpoint: Path, steps: int, save_every: int) -> None:
    if dist.get_rank() == 0 and not corpus.exists():
        write_corpus(corpus)
    dist.barrier()
    dataset = ConcatDataset(open_sources(corpus))
    # The sums are 5% of the texts, and 30% of each epoch's 500 draws.
    sampler = tfs.DistributedShardSampler(dataset, proportions=[0.7, 0.3], epoch_size=500)
    lengths = tfs.labels_of(dataset, "length")  # This reads no tokens.
    tokens = tfs.TokenBatchSampler(sampler, lengths, max_tokens=1_024)
    tokens.check_ranks()
    loader = tfs.ShardLoader(dataset, batch_sampler=tokens, collate_fn=pad)

    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        done = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    parallel_model = DistributedDataParallel(model)

    for step, texts in enumerate(islice(loader.forever(), max(0, steps - done)), start=done + 1):
        optimizer.zero_grad()
        loss = backward(parallel_model, texts)
        optimizer.step()
        if dist.get_rank() == 0 and (step % save_every == 0 or step == steps):
            state = {name: part.state_dict() for name, part in parts.items()}
            partial = checkpoint.with_name(checkpoint.name + ".partial")
            torch.save(state | {"step": step}, partial)
            partial.replace(checkpoint)
            print(f"step {step}, epoch {sampler.epoch}: loss {loss:.3f} a token", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--corpus", type=Path, default=Path("corpus"), metavar="FOLDER")
    parser.add_argument("--checkpoint", type=Path, default=Path("language_model.pt"))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=25, metavar="STEPS")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.corpus, arguments.checkpoint, arguments.steps, arguments.save_every)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
