"""``--strict-skips`` and the ``cuda`` mark, in a small suite under a copy of conftest.py."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SKIP_MODULE = "import pytest\npytest.importorskip('absent_package')"
TESTS = """
import pytest

def test_plain(): pass
def test_in_body(): pytest.skip("no time")
@pytest.mark.skipif(True, reason="no time")
def test_by_mark(): pass
def test_in_fixture(skipping): pass
@pytest.fixture
def skipping(): pytest.importorskip("absent_package")

@pytest.mark.cuda
def test_one_gpu(): pass
@pytest.mark.cuda(2)
def test_two_gpus(unaffordable): pass
@pytest.fixture
def unaffordable(): raise AssertionError

def test_data(public_data): pytest.skip("a file is not in ../shared/data")
"""
FILES = {
    "torch.py": "class cuda:\n    device_count = lambda: 1",
    "tests/conftest.py": Path(__file__).with_name("conftest.py").read_text(),
    "tests/test_cases.py": TESTS,
    "tests/test_module.py": SKIP_MODULE,
    "tests/test_flower.py": SKIP_MODULE,
    "tests/folder/conftest.py": SKIP_MODULE,
}
UNEXPECTED = {"test_in_body", "test_by_mark", "test_in_fixture", "test_module", "folder"}
EXPECTED = {"test_two_gpus", "test_data", "test_flower"}


def run_suite(folder, *options, has_flower=False):
    """Return the exit status, and the names of what failed and of what skipped."""
    # A module that is None counts as absent, even where it is installed.
    hide_flower = "import sys\nsys.modules['flwr_datasets'] = None"
    files = FILES | ({"flwr_datasets.py": ""} if has_flower else {"conftest.py": hide_flower})
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    options += ("--strict-markers", "--continue-on-collection-errors", "--junitxml=report.xml")
    job = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "xdist", "--rootdir=.", *options, "tests"],
        cwd=folder,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    cases = list(ElementTree.parse(folder / "report.xml").iter("testcase"))

    def names(*tags):
        chosen = (case for case in cases if any(child.tag in tags for child in case))
        return {case.get("name").removeprefix("tests.") for case in chosen}

    return job.returncode, names("failure", "error"), names("skipped")


def test_any_skip_is_allowed_by_default(tmp_path):
    assert run_suite(tmp_path / "checkout") == (0, set(), UNEXPECTED | EXPECTED)


@pytest.mark.parametrize("workers", ["0", "1"])
def test_unexpected_skips_fail(tmp_path, workers):
    outcome = run_suite(tmp_path / "checkout", "--strict-skips", "-n", workers)
    assert outcome == (1, UNEXPECTED, EXPECTED)


def test_what_is_present_is_no_reason_to_skip(tmp_path):
    (tmp_path / "shared" / "data").mkdir(parents=True)
    outcome = run_suite(tmp_path / "checkout", "--strict-skips", has_flower=True)
    assert outcome == (1, UNEXPECTED | {"test_data", "test_flower"}, {"test_two_gpus"})
