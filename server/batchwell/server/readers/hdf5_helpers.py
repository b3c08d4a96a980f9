"""Processes that decode HDF5 chunks beside this one, for filters that only run under h5py's lock.

Each is a fresh interpreter that runs this file, so nothing is forked and no `__main__` is imported again.
It is asked for a region on its standard input, and leaves the values in a buffer that both have mapped.
"""

import functools
import json
import math
import mmap
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BUFFER_BYTES = 64 << 20  # only the pages that are used take memory
_MOST_HELPERS = 7  # each takes about 50 MB
_PATIENCE_SECONDS = 0.05  # a shorter load is over before a helper has started


class Helper:
    def __init__(self) -> None:
        descriptor = os.memfd_create("batchwell-chunks")
        try:
            os.ftruncate(descriptor, _BUFFER_BYTES)
            self._buffer = mmap.mmap(descriptor, _BUFFER_BYTES)
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(descriptor)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[descriptor],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for its owner, whose end closes its input
            )
        finally:
            os.close(descriptor)

    def answers(self) -> bool:
        """Wait for its next word: that it has started, or that the values are there."""
        assert self._process.stdout
        return self._process.stdout.read(1) == b"+"

    def read(self, path: Path, name: str, region: tuple[slice, ...], dtype: Any) -> NDArray[Any] | None:
        """The values, until the next call. None if it failed: reading them here then gives the reason."""
        assert self._process.stdin
        shape = [part.stop - part.start for part in region]
        if math.prod(shape) * dtype.itemsize > _BUFFER_BYTES:
            return None
        request = [str(path), name, [[part.start, part.stop] for part in region]]
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        return np.ndarray(shape, dtype, self._buffer) if self.answers() else None

    def stop(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError, ValueError), self._process:
            pass


class Helpers:
    """Turns at decoding: one in this process, and one in each helper that is ready."""

    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[Helper | None] = queue.SimpleQueue()
        self._idle.put(None)
        self._started: list[tuple[Helper, threading.Thread]] = []
        self._lock = threading.Lock()
        self._busy = 0
        self._since = time.monotonic()

    @contextmanager
    def turn(self) -> Iterator[Helper | None]:
        with self._lock:
            self._busy += 1
            is_wanted = len(self._started) < min(self._busy - 1, _MOST_HELPERS)
            if is_wanted and time.monotonic() - self._since >= _PATIENCE_SECONDS:
                with suppress(OSError, AttributeError):  # no processes or no memfd: the load is only slower
                    self._start()
        helper = self._idle.get()
        try:
            yield helper
        finally:
            with self._lock:
                self._busy -= 1
            self._idle.put(helper)

    def stop(self) -> None:
        for helper, greeter in self._started:
            helper.stop()
            greeter.join()

    def _start(self) -> None:
        helper = Helper()

        def greet() -> None:
            with suppress(ValueError):  # stopped meanwhile
                if helper.answers():
                    self._idle.put(helper)

        greeter = threading.Thread(target=greet, name="batchwell-helper")
        greeter.start()
        self._started.append((helper, greeter))


def _serve(descriptor: int) -> None:
    import h5py
    import hdf5plugin  # noqa: F401  (importing it registers its filters)

    @functools.lru_cache(maxsize=4)
    def open_array(path: str, name: str) -> Any:
        return h5py.File(path, "r", locking=False)[name]  # the owner holds the lock

    buffer = mmap.mmap(descriptor, _BUFFER_BYTES)
    os.write(1, b"+")
    for line in sys.stdin:
        path, name, bounds = json.loads(line)
        try:
            dataset = open_array(path, name)
            values = np.ndarray([stop - start for start, stop in bounds], dataset.dtype, buffer)
            dataset.read_direct(values, tuple(slice(*pair) for pair in bounds))
        except Exception:
            os.write(1, b"-")
        else:
            os.write(1, b"+")


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
