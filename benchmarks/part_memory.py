"""The memory of a server with one of N parts, beside one with the whole, and what each reads.

Memory is the process's private memory and its segment, once it is ready. The target is 1/N of the data plus an idle
server, which is one with a few rows in the same format. The peak also counts mapped libraries, for all three alike.
"""

import io
import os
import re
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import show
from benchmarks.photo_files import write_photos
from tests.support import ServerProcess

PARTS = 4
MEASURED_PART = 1  # it has a neighbour on each side
MEGABYTES = 400


def measure() -> dict[str, Any]:
    return {name: _compare(write) for name, write in FORMATS.items()}


def _compare(write: Callable[[Path, float], str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        idle = _serve(write(Path(small), 0.5))
        source = write(Path(large), MEGABYTES)
        whole, part = _serve(source), _serve(source, "--part", f"{MEASURED_PART}/{PARTS}")
    return {
        "MB": {"idle": idle, "whole": whole, "part": part},
        "part over target": part["memory"] / (whole["segment"] / PARTS + idle["memory"]),
        "part over whole, less idle": {
            key: (part[key] - idle[key]) / (whole[key] - idle[key]) for key in ("memory", "peak", "read")
        },
    }


def _serve(source: str, *options: str) -> dict[str, float]:
    """In MB. What it read counts system calls, its workers' too, whether or not they reached the disk."""
    with ServerProcess(f"d={source}", "--device", "cpu", *options) as server:
        process = Path(f"/proc/{server.process.pid}")
        status, read = (process / "status").read_text(), _number("rchar", (process / "io").read_text())
        segment = max(each.stat().st_size for each in (process / "fd").iterdir() if "memfd:" in os.readlink(each))
    private, peak = (1024 * _number(name, status) for name in ("RssAnon", "VmHWM"))
    return {"memory": (private + segment) / 1e6, "segment": segment / 1e6, "peak": peak / 1e6, "read": read / 1e6}


def _number(name: str, text: str) -> int:
    found = re.search(rf"{name}:\s*(\d+)", text)
    assert found
    return int(found[1])


def _rows(megabytes: float) -> tuple[np.ndarray, np.ndarray]:
    """Of 4 KiB each, and their labels."""
    count = int(megabytes * 1e6) // 4096
    values = np.random.default_rng(0).integers(0, 1 << 12, (count, 1024), np.int32)
    return values, np.arange(count) % 10


def _npy(folder: Path, megabytes: float) -> str:
    np.save(folder / "x.npy", _rows(megabytes)[0])
    return str(folder / "x.npy")


def _hdf5(folder: Path, megabytes: float) -> str:
    with h5py.File(folder / "d.h5", "w") as file:
        x, file["y"] = _rows(megabytes)
        file.create_dataset("x", data=x, chunks=(64, 1024), compression="lzf")
    return str(folder / "d.h5")


def _parquet(folder: Path, megabytes: float) -> str:
    x, y = _rows(megabytes)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), 1024), "y": y})
    pq.write_table(table, folder / "d.parquet", row_group_size=2048, use_dictionary=False, compression="none")
    return str(folder / "d.parquet")


def _token_lists(folder: Path, megabytes: float) -> str:
    x, _ = _rows(megabytes)
    offsets = np.unique(np.random.default_rng(0).integers(0, x.size, len(x)))
    table = pa.table({"tokens": pa.ListArray.from_arrays(offsets, x.ravel())})
    pq.write_table(table, folder / "d.parquet", row_group_size=2048, use_dictionary=False, compression="none")
    return str(folder / "d.parquet")


def _short_texts(folder: Path, megabytes: float) -> str:
    """Planning measures every row of the whole, which shows in the peak where rows are small."""
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), int(megabytes * 1e6), np.uint8)
    offsets = np.arange(0, len(letters), 100)
    offsets[1:-1] += np.arange(len(offsets) - 2) % 50
    texts = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(letters))
    pq.write_table(pa.table({"text": texts}), folder / "d.parquet", row_group_size=100_000, compression="none")
    return str(folder / "d.parquet")


def _photos(folder: Path, megabytes: float) -> str:
    write_photos(folder, max(int(megabytes * 10), 20))
    return str(folder)


def _tar_shards(folder: Path, megabytes: float) -> str:
    _photos(folder / "photos", megabytes)
    paths = sorted((folder / "photos").rglob("*.jpg"))
    for start in range(0, len(paths), 250):
        with tarfile.open(folder / f"{start:06}.tar", "w") as archive:
            for row, path in enumerate(paths[start : start + 250], start):
                for name, content in ((f"{row}.jpg", path.read_bytes()), (f"{row}.cls", b"%d" % (row % 10))):
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return str(folder / "*.tar")


FORMATS = {
    ".npy": _npy,
    "HDF5, lzf": _hdf5,
    "Parquet, fixed lists": _parquet,
    "Parquet, varying lists": _token_lists,
    "Parquet, short texts": _short_texts,
    "a folder of JPEGs": _photos,
    "tar shards of JPEGs": _tar_shards,
}

if __name__ == "__main__":
    show(measure())
