"""Trains on a ReshuffledDataset and logs its batches. It never calls close().

Usage: reshuffling_run.py FOLDER ENDING. Run by one launcher for each silo.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch.distributed as dist

import torchfedshard as tfs

SILO_SIZES, FRACTION, EPOCHS, BATCH_SIZE = (25, 16), 0.5, 5, 4


class Dies(np.ndarray):
    """An array that kills its process when the background thread reads it."""

    is_armed = False

    def __getitem__(self, index):
        if Dies.is_armed and threading.current_thread() is not threading.main_thread():
            os.kill(os.getpid(), signal.SIGKILL)
        return np.asarray(self)[index]


def wait_for_the_background():
    for thread in threading.enumerate():
        if thread.name == "reshuffle":
            thread.join()


def main(folder, ending):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # So that the rank, not its launcher, reacts.
    dist.init_process_group("gloo")
    rank, silo = dist.get_rank(), int(os.environ["GROUP_RANK"])
    numbers = np.arange(SILO_SIZES[silo]) + sum(SILO_SIZES[:silo])
    # Strided, so that it is read through its class. Wide, so that a transfer has several rounds.
    wide = np.repeat(numbers[:, None], 2**18, axis=1)[:, ::2].view(Dies)
    own = tfs.ArrayDataset((wide, numbers))
    data = tfs.ReshuffledDataset(
        own, FRACTION, silo=silo, store=folder / f"store-{silo}", timeout=60
    )
    sampler = tfs.DistributedShardSampler(data, tail="repeat")
    loader = tfs.ShardLoader(data, BATCH_SIZE, sampler=sampler, drop_last=False)
    if (saved := folder / f"state-{rank}.json").exists():
        loader.load_state_dict(json.loads(saved.read_text()))
    started = time.monotonic()
    try:
        for epoch in range(sampler.epoch, EPOCHS):
            loader.set_epoch(epoch)
            if (ending, epoch, rank) == ("killed in a transfer", 2, 3):
                wait_for_the_background()
                Dies.is_armed = True
            for step, (rows, batch) in enumerate(loader):
                assert (rows == batch[:, None]).all()
                if (ending, epoch, step, rank) == ("killed in an epoch", 3, 1, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                if ending == "killed in a transfer" and epoch == 2:
                    continue  # The other ranks' checkpoints must not be ahead of the dead one's.
                if ending == "killed in an epoch" and (epoch, step) >= (3, 1):
                    continue
                with (folder / f"batches-{rank}.jsonl").open("a") as log:
                    print(json.dumps([epoch, batch.tolist()]), file=log)
                saved.write_text(json.dumps(loader.state_dict()))
            started = time.monotonic()
    except RuntimeError as error:
        report = {"error": str(error), "seconds": time.monotonic() - started}
        (folder / f"error-{rank}.json").write_text(json.dumps(report))
        raise
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
