"""Processes that decode HDF5 chunks beside this one, for filters that only run under h5py's lock.

Each is a fresh interpreter that runs this file, so nothing is forked and no `__main__` is imported again.
It is asked for a region over a socket, and leaves the values in a buffer that both have mapped.
"""

import functools
import json
import math
import mmap
import os
import queue
import socket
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
        environment = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path))), "OMP_NUM_THREADS": "1"}
        with open(os.memfd_create("batchwell-chunks"), "r+b") as memory:
            memory.truncate(_BUFFER_BYTES)
            self._buffer = mmap.mmap(memory.fileno(), _BUFFER_BYTES)
            self._line, theirs = socket.socketpair()
            for end in (self._line, theirs):
                end.setblocking(True)  # whatever default timeout the user has set
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", __file__, str(memory.fileno())],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,  # not for answers, since filters may print
                    stderr=subprocess.DEVNULL,
                    pass_fds=[memory.fileno()],
                    env=os.environ | environment,
                    start_new_session=True,  # Ctrl-C is for its owner, whose end closes the socket
                )

    def answers(self) -> bool:
        """Wait for its next word: that it has started, or that the values are there."""
        with suppress(OSError):
            return self._line.recv(1) == b"+"
        return False

    def read(self, path: Path, name: str, region: tuple[slice, ...], dtype: Any) -> NDArray[Any] | None:
        """The values, until the next call. None if it failed: reading them here then gives the reason."""
        shape = [part.stop - part.start for part in region]
        if math.prod(shape) * dtype.itemsize > _BUFFER_BYTES:
            return None
        request = [str(path), name, [[part.start, part.stop] for part in region]]
        with suppress(OSError):
            self._line.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
        return np.ndarray(shape, dtype, self._buffer) if self.answers() else None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._line.shutdown(socket.SHUT_RDWR)
        self._line.close()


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
    os.write(0, b"+")
    for line in sys.stdin:
        path, name, bounds = json.loads(line)
        try:
            dataset = open_array(path, name)
            values = np.ndarray([stop - start for start, stop in bounds], dataset.dtype, buffer)
            dataset.read_direct(values, tuple(slice(*pair) for pair in bounds))
        except Exception:
            os.write(0, b"-")
        else:
            os.write(0, b"+")


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
