"""Bytes a second by the wire on loopback, beside Arrow Flight sending shuffled batches of the same arrays.

"gRPC alone" is the ceiling that grpcio sets: it sends one ready-made frame again and again, and the client drops it.
"""

import contextlib
import functools
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import grpc
import numpy as np
import pyarrow as pa
import torch
from pyarrow import flight

from batchwell.client import connect
from batchwell.protocol.limits import FRAME_BYTES
from batchwell.server import serve
from benchmarks.harness import interleaved, rows_per_second, show
from benchmarks.workloads import WORKLOADS, Workload, as_tensors, check_epoch

FRAMES_A_CALL = 1000


def measure() -> dict[str, Any]:
    torch.set_num_threads(1)
    # Flight's tensors view its read-only buffers, which spares it the copy that makes a batch the trainer's own.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    return {workload.name: _measure(workload) for workload in WORKLOADS}


def _measure(workload: Workload) -> dict[str, Any]:
    arrays = workload.arrays()
    with (
        serve({"data": arrays}, device="cpu") as server,
        _peer(functools.partial(_serve_flight, workload)) as port,
        _peer(_serve_frames) as frames_port,
    ):
        data = connect(server.address, transport="wire")
        loaders = {
            "Batchwell": data.batches(workload.batch_size, workload.names, device="cpu"),
            "Arrow Flight": _FlightLoader(workload, port),
        }
        for name, loader in loaders.items():
            check_epoch(name, loader, as_tensors(arrays))
        trials = {name: functools.partial(rows_per_second, each) for name, each in loaders.items()}
        trials["gRPC alone"] = lambda: _frame_bytes_per_second(frames_port) / workload.row_bytes
        rates = interleaved(trials, 9)
    return {
        "MB a second": {name: rate * workload.row_bytes / 1e6 for name, rate in rates.items()},
        "over Arrow Flight": rates["Batchwell"] / rates["Arrow Flight"],
    }


class _FlightServer(flight.FlightServerBase):
    """Gathers with NumPy, which is faster than Arrow's `take` here, and wraps the result without a copy."""

    def __init__(self, workload: Workload) -> None:
        super().__init__("grpc://127.0.0.1:0")
        self._workload = workload
        self._arrays = workload.arrays()

    def do_get(self, context: Any, ticket: Any) -> flight.GeneratorStream:
        order, size = np.random.default_rng().permutation(self._workload.rows), self._workload.batch_size
        batches = (self._batch(order[start : start + size]) for start in range(0, len(order), size))
        return flight.GeneratorStream(self._batch(order[:1]).schema, batches)

    def _batch(self, rows: np.ndarray) -> pa.RecordBatch:
        gathered = (array.take(rows, axis=0).reshape(len(rows), -1) for array in self._arrays.values())
        columns = [pa.FixedSizeListArray.from_arrays(pa.array(each.reshape(-1)), each.shape[1]) for each in gathered]
        return pa.record_batch(columns, names=list(self._arrays))


class _FlightLoader:
    def __init__(self, workload: Workload, port: int) -> None:
        self._shapes = [shape for shape, _ in workload.fields.values()]
        self._client = flight.connect(f"grpc://127.0.0.1:{port}")

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for chunk in self._client.do_get(flight.Ticket(b"epoch")):
            yield [
                torch.from_numpy(column.values.to_numpy().reshape(-1, *shape))
                for column, shape in zip(chunk.data.columns, self._shapes, strict=True)
            ]


@contextlib.contextmanager
def _peer(run: Callable[[Connection], None]) -> Iterator[int]:
    """The port of a server in a process of its own."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=run, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def _serve_flight(workload: Workload, pipe: Connection) -> None:
    server = _FlightServer(workload)
    pipe.send(server.port)
    server.serve()


def _serve_frames(pipe: Connection) -> None:
    bytes(4 * FRAME_BYTES)  # once glibc has freed a block this large, it keeps smaller ones for reuse
    send = grpc.unary_stream_rpc_method_handler(lambda *_: iter([b"x" * FRAME_BYTES] * FRAMES_A_CALL))
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("frames", {"send": send})])
    pipe.send(server.add_insecure_port("127.0.0.1:0"))
    server.start()
    server.wait_for_termination()


def _frame_bytes_per_second(port: int) -> float:
    options = [("SingleThreadedUnaryStream", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        start = time.perf_counter()
        return sum(map(len, channel.unary_stream("/frames/send")(b""))) / (time.perf_counter() - start)


if __name__ == "__main__":
    show(measure())
