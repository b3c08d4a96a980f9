"""Serving four times the memory limit from disk, and restarting from the cache.

python -m benchmarks.disk
"""

import ctypes
import io
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.protocol.cgroups import enclosing_groups
from benchmarks.harness import interleaved, show
from tests.support import BATCHWELL, ServerProcess

LIMIT = 640 << 20  # for the server and the trainer together; importing torch takes a third of it
SAMPLE = (3, 128, 128)
ROWS = -(-4 * LIMIT // int(np.prod(SAMPLE)))
DISTINCT = 101  # samples, each compressed once, so that making the file takes seconds
BATCH = 64
BASELINE_SECONDS = 3
JPEGS, SERVED_SIDE = 50_000, 64
JPEG_SIDES = (64, 256)  # the smaller they are, the less a restart saves
TRIALS = 3


def measure() -> dict:
    # Not /tmp, which may be memory.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        results = {"larger_than_memory": larger_than_memory(Path(folder))}
    for side in JPEG_SIDES:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            results[f"restart_{side}x{side}"] = restart(Path(folder), side)
    return results


def larger_than_memory(folder: Path) -> dict:
    """Whole epochs from `--device disk`, against h5py in a DataLoader with its best number of workers.

    The file has one gzip chunk a sample, which is the kindest layout to h5py.
    """
    path, cache = folder / "images.h5", folder / "cache"
    write_hdf5(path)
    evict(path)
    cores = len(os.sched_getaffinity(0))
    with (
        memory_limit("batchwell") as ours,
        memory_limit("h5py") as theirs,
        ServerProcess(path, "--device", "disk", "--cache-dir", cache, command=[*ours, *BATCHWELL]) as server,
    ):
        [entry] = cache.iterdir()

        def cold(*arguments: Any) -> float:
            evict(path)
            evict(entry)
            return trainer(*arguments)

        trials = {"batchwell": partial(cold, ours, "batchwell", server.address, entry)}
        trials |= {workers: partial(cold, theirs, "h5py", workers, path) for workers in ("0", str(min(cores, 4)))}
        medians = interleaved(trials, TRIALS)
    batchwell = medians.pop("batchwell")
    return {
        "method": "cgroup" if ours else "pages evicted after each half of the limit",
        "limit_bytes": LIMIT,
        "dataset_bytes": ROWS * int(np.prod(SAMPLE)),
        "batchwell_rows_per_second": batchwell,
        "h5py_rows_per_second_by_workers": medians,
        "ratio": batchwell / max(medians.values()),
    }


def restart(folder: Path, side: int) -> dict:
    """Seconds from the command to its ready line, with an empty cache and with a current one."""
    write_jpegs(folder / "images", side)
    options = ["--device", "cpu", "--image-size", f"{SERVED_SIDE}x{SERVED_SIDE}"]
    cache = folder / "cache"

    def start(is_first: bool) -> float:
        if is_first:
            shutil.rmtree(cache, ignore_errors=True)
        began = time.perf_counter()
        with ServerProcess(folder / "images", *options, "--cache-dir", cache):
            return time.perf_counter() - began

    first, again = interleaved({"first": partial(start, True), "again": partial(start, False)}, TRIALS).values()
    return {
        "jpegs": JPEGS,
        "served_side": SERVED_SIDE,
        "first_seconds": first,
        "restart_seconds": again,
        "ratio": first / again,
    }


def pictures(shape: tuple[int, int, int]) -> np.ndarray:
    """Gradients under noise, which compress about as photographs do."""
    random = np.random.default_rng(0)
    slopes = random.uniform(-1, 1, (DISTINCT, 3, 1, 1, 1)) * 40 / max(shape)
    ramps = 128 + (slopes * np.indices(shape)).sum(axis=1)
    return (ramps + random.normal(0, 5, ramps.shape)).clip(0, 255).astype(np.uint8)


def write_hdf5(path: Path) -> None:
    import h5py

    chunks = [zlib.compress(sample.tobytes(), 4) for sample in pictures(SAMPLE)]
    with h5py.File(path, "w") as file:
        file["y"] = np.arange(ROWS)
        x = file.create_dataset("x", (ROWS, *SAMPLE), np.uint8, chunks=(1, *SAMPLE), compression="gzip")
        for row in range(ROWS):
            x.id.write_direct_chunk((row, 0, 0, 0), chunks[row % DISTINCT])


def write_jpegs(folder: Path, side: int) -> None:
    from PIL import Image

    encoded = []
    for pixels in pictures((side, side, 3)):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
        encoded.append(file.getvalue())
    for label in range(10):
        (folder / str(label)).mkdir(parents=True)
    for number in range(JPEGS):
        (folder / str(number % 10) / f"{number}.jpg").write_bytes(encoded[number % DISTINCT])


@contextmanager
def memory_limit(name: str) -> Iterator[list[str]]:
    """The words that put a command in a new control group under ours; no words, where that is not allowed."""
    for parent, kind in list(enclosing_groups("memory"))[:1]:
        group = parent / f"benchmark-{name}-{os.getpid()}"
        try:
            try:
                group.mkdir()
                (group / ("memory.max" if kind == "cgroup2" else "memory.limit_in_bytes")).write_text(f"{LIMIT}")
            except OSError:
                break
            yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
            return
        finally:
            with suppress(OSError):
                group.rmdir()
    yield []


def evict(path: Path) -> None:
    """Drop a file from the page cache, which first takes dropping it from this process's mappings."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(str(path)):
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def trainer(limited: list[str], kind: str, argument: str, path: Path) -> float:
    code = f"from benchmarks.disk import train; train({kind!r}, {argument!r}, {str(path)!r}, {not limited})"
    root = Path(__file__).parent.parent
    return float(subprocess.check_output([*limited, sys.executable, "-c", code], cwd=root))


class Hdf5Rows:
    def __init__(self, path: str) -> None:
        self._path = path
        self._columns = None

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> tuple:
        if self._columns is None:  # opened in each worker
            import h5py

            file = h5py.File(self._path)
            self._columns = file["x"], file["y"][:]
        x, y = self._columns
        return x[row], y[row]


def train(kind: str, argument: str, path: str, must_evict: bool) -> None:
    """Print the rows a second. h5py is stopped early: it is slow, and its rate is steady."""
    import torch

    from batchwell.client import connect

    torch.set_num_threads(1)
    if kind == "batchwell":
        loader = connect(argument, transport="shared").batches(BATCH, ("x", "y"), device="cpu")
    else:
        loader = torch.utils.data.DataLoader(Hdf5Rows(path), BATCH, shuffle=True, num_workers=int(argument))
    corners = torch.from_numpy(pictures(SAMPLE)[:, :, -1, -1].copy())
    seen, start = [], None
    for step, (x, y) in enumerate(loader):
        start = start or time.perf_counter()
        seen += y.tolist()  # a kept tensor can stop glibc from reusing its batch's memory
        assert torch.equal(x[:, :, -1, -1], corners[y % DISTINCT])
        if must_evict and step % (ROWS // 8 // BATCH) == 0:
            evict(Path(path))
        if kind == "h5py" and time.perf_counter() - start > BASELINE_SECONDS:
            break
    seconds = time.perf_counter() - start
    assert kind == "h5py" or sorted(seen) == list(range(ROWS)), "the epoch is not exact"
    print((len(seen) - BATCH) / seconds)


if __name__ == "__main__":
    show(measure())
