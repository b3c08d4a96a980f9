"""The Ray example on a Ray of its own, in which one worker is killed. `test_ray.py` runs it and reads its records."""

import json
import os
import runpy
import signal
import sys
import warnings
from pathlib import Path

import ray.train.torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import batchwell as bw
from tests.conftest import ROOT
from tests.local.support import segments_of


def recording(train_step, folder, fatal_step):
    """Each process gets its own copy of this, and writes a file of what it has trained on."""
    record = {"batches": []}

    def step(model, optimizer, x, y):
        train_step(model, optimizer, x, y)
        high, low = (x[:, -1, :2] * 255).round().long().T
        record["batches"].append((high * 256 + low).tolist())
        record["segments"] = sorted(segments_of(os.getpid()))
        if "role" not in record:
            record["role"] = "trial"
            if dist.is_initialized():
                record["role"] = f"{'restarted ' * (folder / 'killed').exists()}rank {dist.get_rank()}"
                record["messages"] = try_prepared_loaders(folder)
        save(record, folder / f"{os.getpid()}.json")

        if record["role"] == "rank 1" and len(record["batches"]) == fatal_step:
            ray.train.get_all_reported_checkpoints()  # waits until Ray knows of them
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return step


def save(record, path):
    """Ray may end the process at any moment."""
    path.with_suffix(".new").write_text(json.dumps(record))
    path.with_suffix(".new").replace(path)


def try_prepared_loaders(folder):
    """The error for a stream itself, and the warnings for one in a DataLoader."""
    stream = bw.load({"x": folder / "x.npy", "y": folder / "y.npy"}, device="cpu").batches(64)
    messages = []
    try:
        ray.train.torch.prepare_data_loader(stream)
    except bw.BatchwellError as error:
        messages.append(str(error))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        next(iter(ray.train.torch.prepare_data_loader(DataLoader(stream, batch_size=None))))
    return messages + [str(each.message) for each in caught]


def main(folder, fatal_step):
    os.chdir(folder)
    example = runpy.run_path(str(ROOT / "examples" / "with_ray.py"))["main"].__globals__
    example["train_step"] = recording(example["train_step"], folder, fatal_step)
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
    example["main"]("x.npy", "y.npy").to_directory("final")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
