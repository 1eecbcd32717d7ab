"""A forked worker inherits the parent's locks, but not the threads that would release them."""

import re
import threading
from pathlib import Path

from torch.utils.data import DataLoader

import torchfedshard as tfs


class PausingIndex(tfs.ClusterIndex):
    """Keeps the thread ``reader`` inside its first look-up, which lists the keys."""

    def __init__(self, labels):
        super().__init__(labels)
        self.paused, self.resumed = threading.Event(), threading.Event()
        self.reader = threading.Thread(target=self.__getitem__, args=[0])

    def __iter__(self):
        if threading.current_thread() is self.reader:
            self.paused.set()
            self.resumed.wait()
        return super().__iter__()


def test_a_worker_forked_during_another_threads_first_look_up():
    busy, other = PausingIndex([0, 1, 0]), tfs.ClusterIndex([1, 0, 1])
    loader = DataLoader(
        [busy, other],
        collate_fn=lambda batch: batch[0][0].tolist(),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=30,
    )
    busy.reader.start()
    try:
        assert busy.paused.wait(30)
        assert list(loader) == [[0, 2], [1]]
    finally:
        busy.resumed.set()
        busy.reader.join()


def test_no_class_uses_cached_property():
    package = Path(tfs.__file__).parent
    sources = {str(p.relative_to(package)): p.read_text("utf-8") for p in package.rglob("*.py")}
    assert "_core/cluster_index.py" in sources
    use = re.compile(r"(@|import .*|functools\.)cached_property")
    users = [name for name, source in sources.items() if use.search(source)]
    assert users == [], "use lazy_property, which has no lock"
