"""Decoding images on every core.

Pillow holds the GIL for most of the time that a small image takes, so threads alone gain nothing. The
workers are fresh interpreters that run `decoder` as a script: nothing forks, and the user's `__main__`
is not imported again. A decoder that crashes, or a script that has told Pillow to accept truncated files,
cannot touch the data either.
"""

import contextlib
import json
import mmap
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchwell.protocol.errors import BatchwellError, InputError
from batchwell.server.parallel import CORES, in_parallel
from batchwell.server.readers.images import decoder
from batchwell.server.readers.images.decoder import Pixels

# A job must be long beside a round trip to its worker, and short enough for progress and cancelling.
_MOST_FILES_A_JOB = 256
_MOST_BYTES_A_JOB = 8 << 20  # of files, and of pixels

# By default glibc returns each image's memory to the system, and the next one faults it in page by page.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


class Decoded(NamedTuple):
    rows: slice
    pixels: memoryview  # valid until `take` returns
    failures: list[tuple[str, str, str]]  # the path, the exception's class and its message
    remarks: dict[str, int]  # how many images each applies to


def decode_all(paths: Sequence[str], pixels: Pixels | None, take: Callable[[Decoded], None]) -> None:
    """Hand stretches of decoded images to `take`, from several threads. With no `pixels`, only try them."""
    idle: list[_Worker] = []
    step = _job_length(paths, pixels)

    def run(rows: slice) -> None:
        try:
            worker = idle.pop()
        except IndexError:
            worker = _Worker(step * _most_bytes(pixels))
        try:
            take(worker.decode(paths, rows, pixels))
        finally:
            idle.append(worker)

    try:
        in_parallel(run, (slice(at, min(at + step, len(paths))) for at in range(0, len(paths), step)))
    finally:
        for worker in idle:
            worker.stop()


def _most_bytes(pixels: Pixels | None) -> int:
    return 4 * pixels.height * pixels.width if pixels else 1


def _job_length(paths: Sequence[str], pixels: Pixels | None) -> int:
    file_bytes = 1
    with contextlib.suppress(OSError):
        file_bytes += os.path.getsize(paths[len(paths) // 2])
    limits = (
        _MOST_FILES_A_JOB,
        _MOST_BYTES_A_JOB // max(file_bytes, _most_bytes(pixels)),
        max(len(paths) // (8 * CORES), (256 << 10) // file_bytes),  # no core waits long for the last job
    )
    return max(1, min(limits))


class _Worker:
    def __init__(self, capacity: int) -> None:
        with open(os.memfd_create("pixels"), "r+b") if sys.platform == "linux" else tempfile.TemporaryFile() as file:
            file.truncate(capacity)
            self._shared = memoryview(mmap.mmap(file.fileno(), capacity))
            self._process = subprocess.Popen(
                # -S skips site-packages' start-up hooks, and -P keeps the script's folder off the path.
                [sys.executable, "-S", "-P", decoder.__file__, str(file.fileno())],
                env=os.environ | _KEEP_FREED_MEMORY | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[file.fileno()],
                process_group=0,  # Ctrl-C is for its owner. It ends when its standard input does.
            )

    def decode(self, paths: Sequence[str], rows: slice, pixels: Pixels | None) -> Decoded:
        requests, answers, complaints = self._process.stdin, self._process.stdout, self._process.stderr
        assert requests and answers and complaints  # noqa: PT018
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps([pixels, paths[rows]]).encode() + b"\n")
            requests.flush()
        if (line := answers.readline()).endswith(b"\n"):
            size, failures, remarks = json.loads(line)
            return Decoded(rows, self._shared[:size], failures, remarks)
        status = self._process.wait()
        if cause := complaints.read().decode(errors="replace").strip():
            raise BatchwellError(f"{sys.executable} could not start an image decoder: {cause.splitlines()[-1]}")
        raise InputError(
            f"The image decoder died (status {status}) on one of the files from {paths[rows][0]} to "
            f"{paths[rows][-1]}. One of them may be corrupt, or memory may have run out."
        )

    def stop(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process:  # closes the pipes, and waits
            pass
