import importlib
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def jobs():
    return Path(__file__).parent / "jobs"


@pytest.fixture(scope="session")
def specimens(jobs):
    """The module of sample values that the jobs use too."""
    pytest.importorskip("torchvision")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(jobs)
        return importlib.import_module("silo_specimens")
