"""One rank of the two-node job. It writes down what it gets, and waits inside its second epoch until told to go on."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from batchwell.client import connect
from tests.support import eventually

BATCH_SIZE = 64
SEED = 5
PAUSE = 1, 7  # epoch, step


def mapped_inodes():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sorted({int(line.split()[4]) for line in lines if "memfd:batchwell" in line})


def main(folder):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    loader = connect().batches(BATCH_SIZE, ("x", "y"), seed=SEED, pad="never")
    record = {"epochs": [], "transports": []}
    for epoch in range(2):
        batches = []
        for step, (x, y) in enumerate(loader):
            assert torch.equal(x, (y[:, None] * 4 + torch.arange(4)).float())
            batches.append(y.tolist())
            if (epoch, step) == PAUSE:
                record["mapped"] = mapped_inodes()
                (folder / f"paused-{rank}").touch()
                eventually((folder / "go-on").exists, 120)
        record["epochs"].append(batches)
        record["transports"].append(loader.transport)
    (folder / f"rank-{rank}.json").write_text(json.dumps(record))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
