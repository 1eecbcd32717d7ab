"""The public surface, and what importing the package does."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torchfedshard as tfs

SNAPSHOT = Path(__file__).with_name("public-api.txt")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    )


def members(owner):
    ours = [base for base in owner.__mro__ if base.__module__.startswith("torchfedshard")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names if not name.startswith("_")):
        value = getattr(owner, name, None)
        yield f"{owner.__name__}.{name}{signature(value) if callable(value) else ''}"


def public_api():
    exported = {name: getattr(tfs, name) for name in tfs.__all__ if name != "partition"}
    for name in tfs.partition.__all__:
        if name not in exported:
            exported[f"partition.{name}"] = getattr(tfs.partition, name)
    for name, value in exported.items():
        yield f"{name}{signature(value)}"
        if inspect.isclass(value):
            yield from members(value)


def test_names_and_signatures_are_as_released():
    """Lines may be added to the snapshot, and may gain arguments with defaults. Nothing may go."""
    assert list(public_api()) == SNAPSHOT.read_text().splitlines()


def test_the_reference_has_every_public_name(repository):
    documented = set(re.findall(r"\w+", (repository / "docs/api.md").read_text()))
    assert set(re.findall(r"\b[A-Za-z_]\w+", SNAPSHOT.read_text())) - documented <= {
        "arguments",
        "keywords",
    }


def run_python(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_labels_partitions_and_exchanges_need_neither_torch_nor_scipy(tmp_path):
    code = """
import sys, torchfedshard as tfs
labels = [0, 1] * 20
shards = tfs.partition.sorted_shards(labels, 2, shards_per_client=1)
tfs.plan_exchange(shards, labels, max_moves=4).apply().save("shards")
tfs.Partition.load("shards").skew(labels), tfs.ClusterIndex(labels), tfs.read_labels
print(sorted({"torch", "scipy", "matplotlib"} & set(sys.modules)))
"""
    job = run_python(code, tmp_path)
    assert (job.stdout, job.stderr) == ("[]\n", "")


def test_an_unbuilt_checkout_says_what_to_run(tmp_path):
    built = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(Path(tfs.__file__).parent, tmp_path / "torchfedshard", ignore=built)
    # An editable install would lend its extension to the copy.
    without_finders = (
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f)]"
    )
    job = run_python(f"{without_finders}; import torchfedshard", tmp_path)
    assert re.search(r"ImportError: .* not built.* `pip install -e \.`", job.stderr)
