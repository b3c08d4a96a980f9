"""What each rank of a job does. `test_ddp.py` checks what they write down."""

import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from batchwell.client import DatasetChanged, connect, mix
from tests.client.model import batches_of, ignore_torchs_advice, loader_of, rows_of

ROWS, BATCH_SIZE = 97, 8  # the last step has one row


def dataset(address, transport):
    return connect(address, "small", transport=transport).subset(slice(ROWS))


def trained(loader, model):
    """A pass in which every step is a collective, so that a rank with a step more would hang."""
    batches = []
    for batch in loader:
        model(batch[:, None].float()).sum().backward()
        batches.append(batch.tolist())
    return batches


def train(data, stream):
    rank, model = dist.get_rank(), DistributedDataParallel(torch.nn.Linear(1, 1))
    passes = []
    for loader in (stream, loader_of(stream, 2), loader_of(stream, 2, persistent_workers=True)):
        if rank == 0:
            next(iter(loader))
        else:
            iter(loader)
        passes += [trained(loader, model), trained(loader, model)]

    batches_of(stream, 2)
    states = [stream.state_dict()]
    dist.broadcast_object_list(states, src=1)
    resumed = data.batches(5, "y", pad="never")
    resumed.load_state_dict(states[0])
    return {
        "length": len(stream),
        "passes": passes,
        "resumed": batches_of(resumed),
        "evaluated": rows_of(data.batches(BATCH_SIZE, "y", shuffle=False, pad="never")),
        "alone": rows_of(data.batches(BATCH_SIZE, "y", seed=rank, rank=0, world_size=1)),
    }


def mixed(datasets):
    """A pass, then one with other weights from rank 1's state, and the warnings of weights that differ by rank."""
    parts = {"low": datasets["shared"].subset(slice(60)), "high": datasets["wire"].subset(slice(60, None))}
    model, stream = DistributedDataParallel(torch.nn.Linear(1, 1)), mix(parts, rows=33).batches(BATCH_SIZE, "y")
    first = trained(stream, model)
    states = [stream.state_dict()]
    dist.broadcast_object_list(states, src=1)
    changed = mix(parts, {"low": 3, "high": 1}, rows=40).batches(5, "y")
    changed.load_state_dict(states[0])
    second = trained(loader_of(changed, 1), model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches_of(mix(parts, {"low": 1, "high": dist.get_rank()}).batches(4, "y"))
    return {"passes": [first, second], "warnings": [str(each.message) for each in caught]}


def seeded_by_rank(data):
    """The warnings of streams that are meant to agree, and then of two that do not."""
    rank = dist.get_rank()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if rank == 0:
            next(iter(data.batches(3, "y", seed=99)))
        streams = [data.batches(3, "y", seed=seed) for seed in (1, 2)]
        for stream in streams[::-1] if rank else streams:
            batches_of(stream)
        batches_of(data.batches(3, "y", seed=rank, weights=range(ROWS)))
        false_alarms = len(caught)
        batches_of(data.batches(4, "y", seed=rank))
        batches_of(data.split(0.5, 0.5, seed=rank)[0].batches(4, "y"))
    return {"false alarms": false_alarms, "warnings": [str(each.message) for each in caught]}


def served_other_data(addresses):
    """Rank 0 goes first, so that rank 1 is the one to notice."""
    rank, errors = dist.get_rank(), []
    data = connect(addresses[rank], "large")
    for turn in range(2):
        for loader in (data.batches(8), loader_of(data.batches(8), 1)) if turn == rank else ():
            try:
                next(iter(loader))
            except DatasetChanged as error:
                errors.append(str(error))
        dist.barrier()
    next(iter(data.batches(8, rank=0, world_size=1)))
    return errors


def under_torchrun(folder, address, other_address):
    datasets = {transport: dataset(address, transport) for transport in ("shared", "wire")}
    streams = {transport: data.batches(BATCH_SIZE, "y") for transport, data in datasets.items()}
    dist.init_process_group("gloo")
    results = {transport: train(data, streams[transport]) for transport, data in datasets.items()}
    results["mixed"] = mixed(datasets)
    results["seeds"] = seeded_by_rank(datasets["shared"])
    results["errors"] = served_other_data([address, other_address])
    finish(folder, results)


class StreamsInWorker(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data.batches(BATCH_SIZE, "y"))


def started_rank(rank, folder, method, data, streams):
    ignore_torchs_advice()
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    # Workers start the other way, and in a spawned one torch.distributed knows nothing of the job.
    options = {"multiprocessing_context": "forkserver" if method == "fork" else "fork"}
    torch.multiprocessing.set_forkserver_preload(["tests.client.model", "batchwell.client.dataset"])
    results = [[batches_of(stream), batches_of(loader_of(stream, 1, **options))] for stream in streams]
    finish(folder, {"streams": results, "in worker": batches_of(loader_of(StreamsInWorker(data), 1, **options))})


def starting_ranks(folder, address):
    datasets = [dataset(address, transport) for transport in ("shared", "wire")]
    for method in ("fork", "spawn"):
        streams = [data.batches(BATCH_SIZE, "y") for data in datasets]
        loaders = [loader_of(stream, 1, persistent_workers=True) for stream in streams]
        for loader in loaders:
            batches_of(loader)
        Path(folder, method).mkdir()
        arguments = Path(folder, method), method, datasets[0], streams
        torch.multiprocessing.start_processes(started_rank, arguments, nprocs=2, start_method=method)
        Path(folder, method, "parent.json").write_text(json.dumps([batches_of(loader) for loader in loaders]))


def finish(folder, results):
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    ignore_torchs_advice()
    (under_torchrun if dist.is_torchelastic_launched() else starting_ranks)(*sys.argv[1:])
