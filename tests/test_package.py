"""The public surface, and what importing the package does."""

import ast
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
    pages = "".join(path.read_text() for path in repository.glob("docs/api/*.md"))
    names = {entry.partition("(")[0] for entry in SNAPSHOT.read_text().splitlines()}
    names = {name for name in names if name.startswith("partition.") or "." not in name}
    for path in repository.glob("torchfedshard/integrations/[!_]*.py"):
        exported = re.search(r"__all__ = (.*)", path.read_text())[1]
        names |= {f"integrations.{path.stem}.{name}" for name in ast.literal_eval(exported)}
    assert set(re.findall(r"^::: torchfedshard\.(.*)", pages, re.MULTILINE)) == names


def test_no_package_uses_the_private_members_of_another():
    root, defined, used = Path(tfs.__file__).parent, set(), {}
    for path in root.rglob("*.py"):
        package = path.relative_to(root).parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.add((package, node.name))
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add((package, node.id))
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                defined.add((package, node.attr))
            elif isinstance(node, ast.Attribute):
                used[package, node.attr] = f"{path}:{node.lineno}"
            elif isinstance(node, ast.ImportFrom) and node.module.count(".") > 1:
                used |= {(package, each.name): f"{path}:{node.lineno}" for each in node.names}
    private = {key for key in used if re.match(r"_(?!_|fields$|asdict$|replace$)", key[1])}
    frameworks_own = (
        "_combined_loader",
        "_data_fetcher",
        "_results",
        "_get_train_sampler",
        "_indices",
    )
    private -= {("integrations", name) for name in frameworks_own}
    private.remove(("datasets", "_indices"))  # Hugging Face's row mapping has no public name.
    assert len(private) > 3
    assert {used[key] for key in private - defined} == set()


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
