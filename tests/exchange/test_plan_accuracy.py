"""The accuracy benchmark trains as its recipe says, and planning pays on real images."""

import pytest
import torch

import torchfedshard as tfs


@pytest.fixture
def accuracy(repository, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.syspath_prepend(repository)
    from benchmarks import accuracy

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As the benchmark does. More are far slower on a busy machine.
    yield accuracy
    torch.set_num_threads(threads)


def test_the_written_out_step_is_torchs_sgd(accuracy):
    layers = accuracy.first_layers(seed=0)
    torch.manual_seed(0)
    linears = [torch.nn.Linear(784, 200), torch.nn.Linear(200, 200), torch.nn.Linear(200, 10)]
    model = torch.nn.Sequential(
        linears[0], torch.nn.ReLU(), linears[1], torch.nn.ReLU(), linears[2]
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for size in (50, 50, 7):
        images, labels = torch.rand(size, 784), torch.randint(10, (size,))
        accuracy.sgd_step(layers, images, labels)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    for (weight, bias), linear in zip(layers, linears, strict=True):
        torch.testing.assert_close(weight, linear.weight.T, atol=1e-6, rtol=0)
        torch.testing.assert_close(bias, linear.bias, atol=1e-6, rtol=0)


def test_the_benchmark_balances_with_the_samplers_default(accuracy):
    default = tfs.DistributedShardSampler.__init__.__kwdefaults__["max_repeats"]
    assert default == accuracy.MAX_REPEATS


def test_one_round_gains_from_a_planned_balanced_exchange(accuracy, fashion_mnist_root, tmp_path):
    results = tmp_path / "results.jsonl"
    lab = accuracy.Lab(fashion_mnist_root, results, rounds=1)
    plain = lab.accuracy(accuracy.Setting(0, held_out=True), seed=0)
    setting = accuracy.Setting(0.05, held_out=True, features=True, **accuracy.PLANNED_BALANCED)
    planned = lab.accuracy(setting, seed=0)
    assert planned > plain + 15
    assert lab.accuracy(setting, seed=0) == planned
    assert len(results.read_text().splitlines()) == 2


def test_the_table_and_the_plot(accuracy, tmp_path):
    pytest.importorskip("matplotlib")
    scores = {"Plain": {"0%": [70, 72, 74], "1%": [75, 75, 75]}, "Ours": {"1%": [80, 81, 82]}}
    assert accuracy.table("Moved", scores).splitlines() == [
        "| Moved | 0% | 1% |",
        "| --- | --- | --- |",
        "| Plain | 72.0 ± 2.0 | 75.0 ± 0.0 |",
        "| Ours |  | 81.0 ± 1.0 |",
    ]
    accuracy.plot("Moved", scores, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
