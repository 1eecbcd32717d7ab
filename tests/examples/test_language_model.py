"""Runs examples/language_model.py. Under torchrun, this file is the job that calls its parts."""

import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def job(example, folder):
    dist.init_process_group("gloo")
    for name, steps in [("unbroken", 14), ("resumed", 3), ("resumed", 14)]:
        example["train"](folder / "corpus", folder / f"{name}.pt", steps, 100)
        dist.barrier()

    counting, sums = map(list, example["open_sources"](folder / "corpus"))
    model = torch.nn.parallel.DistributedDataParallel(example["LanguageModel"]())
    example["backward"](model, example["pad"]([counting[:9], sums[:2]][dist.get_rank()]))
    alone, texts = example["LanguageModel"](), counting[:9] + sums[:2]
    alone.load_state_dict(model.module.state_dict())
    (alone(example["pad"](texts)) / sum(len(text["tokens"]) - 1 for text in texts)).backward()
    gradients = [[weights.grad for weights in each.parameters()] for each in (model, alone)]
    torch.save(gradients, folder / f"gradients-{dist.get_rank()}.pt")
    dist.destroy_process_group()


def test_weighs_every_token_alike_and_resumes(torchrun, repository, tmp_path):
    example = repository / "examples/language_model.py"
    torchrun(2, __file__, example, tmp_path)
    torch.testing.assert_close(*torch.load(tmp_path / "gradients-1.pt"))
    unbroken, resumed = (torch.load(tmp_path / f"{name}.pt") for name in ("unbroken", "resumed"))
    torch.testing.assert_close(resumed["model"], unbroken["model"])
    assert resumed["loader"] == unbroken["loader"]

    paths = f"--corpus={tmp_path}/corpus", f"--checkpoint={tmp_path}/resumed.pt"
    output = torchrun(1, example, *paths, "--steps=30").stdout
    lines = [line.split() for line in output.splitlines()]
    assert [line[1] for line in lines] == ["25,", "30,"]
    assert float(lines[-1][5]) < 3  # A model that knows nothing has 4.85.


if __name__ == "__main__":
    job(runpy.run_path(sys.argv[1]), Path(sys.argv[2]))
