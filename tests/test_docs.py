"""Runs the examples in the README, the manual and the docstrings."""

import doctest
import importlib
import pkgutil
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest

import torchfedshard
from torchfedshard import cli

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"(?:<!-- (?:run by (?P<runner>\S+)|file: (?P<file>\S+)) -->\n)?"
    r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```\n(?:\n```text\n(?P<output>.*?)^```)?",
    re.DOTALL | re.MULTILINE,
)
# These install, test or build, as .ci/run does, or are benchmarks that take minutes.
OTHER_COMMANDS = ("pip", "pytest", "pre-commit", "bash", "mkdocs", "export", "python")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.setenv("MPLBACKEND", "Agg")


def run_commands(text, torchrun):
    for line in text.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "torchfedshard":
            assert cli.main(arguments) == 0
        elif program == "torchrun":
            print(torchrun.finish(torchrun.start(*arguments, preload=())).stdout, end="")
        else:
            assert program in OTHER_COMMANDS


def assert_same_output(got, shown):
    """Accuracies may differ by a few points, since processors round differently."""
    got, shown = (re.split(r"(\d+)%", text) for text in (got, shown))
    assert got[::2] == shown[::2]
    assert list(map(int, got[1::2])) == pytest.approx(list(map(int, shown[1::2])), abs=4)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_code_blocks_run_and_print_what_the_page_shows(page, torchrun, capsys, request):
    text, namespace = page.read_text(), {"__name__": "__main__"}
    if page.name == "mindrecord.md":
        shutil.copytree(ROOT / "tests/datasets/mindrecord/a_census", ".", dirs_exist_ok=True)
    if "/usr/share/datasets" in text:
        request.getfixturevalue("fashion_mnist_root")  # It skips if they are not there.
    for block in BLOCK.finditer(text):
        code = textwrap.dedent(block["code"])
        if block["runner"]:
            assert f"docs/{page.name}" in (ROOT / block["runner"]).read_text()
        elif block["file"]:
            Path(block["file"]).write_text(code)
        elif block["language"] == "python":
            blank_lines = "\n" * text.count("\n", 0, block.start("code"))  # For true line numbers.
            exec(compile(blank_lines + code, str(page), "exec"), namespace)
        elif block["language"] == "sh":
            run_commands(code, torchrun)
        else:
            assert block["language"] == "text"
        printed = capsys.readouterr().out
        if block["output"]:
            assert_same_output(printed, block["output"])


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "code", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_docstring_examples_run():
    modules = pkgutil.walk_packages(torchfedshard.__path__, "torchfedshard.")
    # Flower is not in the test environment, so its own tests run that module's examples.
    names = [module.name for module in modules if not module.name.endswith(".flower")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 50
    assert sum(result.failed for result in results) == 0
