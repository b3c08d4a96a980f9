"""Decoding images on every core.

Pillow holds the GIL for most of the time that a small image takes, so threads alone gain nothing. The
workers are fresh interpreters that run `image_decoder` as a script: nothing forks, and the user's `__main__`
is not imported again. A decoder that crashes, or a script that has told Pillow to accept truncated files,
cannot touch the data either.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchwell.protocol.errors import BatchwellError, InputError
from batchwell.server.plan import BLOCK_BYTES
from batchwell.server.readers import image_decoder
from batchwell.server.readers.image_decoder import Pixels
from batchwell.server.readers.parallel import CORES, in_parallel

# A job must be long beside a round trip to its worker, and short enough for progress and cancelling.
_MOST_FILES_A_JOB = 256
_MOST_FILE_BYTES_A_JOB = 8 << 20


class Decoded(NamedTuple):
    rows: slice
    pixels: bytes
    failures: list[tuple[str, str, str]]  # the path, the exception's class and its message
    remarks: dict[str, int]  # how many images each applies to


def decode_all(paths: Sequence[str], pixels: Pixels | None, take: Callable[[Decoded], None]) -> None:
    """Hand stretches of decoded images to `take`, from several threads. With no `pixels`, only try them."""
    idle: list[_Worker] = []

    def run(rows: slice) -> None:
        try:
            worker = idle.pop()
        except IndexError:
            worker = _Worker()
        try:
            decoded = worker.decode(paths, rows, pixels)
        finally:
            idle.append(worker)
        take(decoded)

    step = _job_length(paths, pixels)
    try:
        in_parallel(run, (slice(at, min(at + step, len(paths))) for at in range(0, len(paths), step)))
    finally:
        for worker in idle:
            worker.stop()


def _job_length(paths: Sequence[str], pixels: Pixels | None) -> int:
    file_bytes = 1
    with contextlib.suppress(OSError):
        file_bytes += os.path.getsize(paths[len(paths) // 2])
    limits = (
        _MOST_FILES_A_JOB,
        _MOST_FILE_BYTES_A_JOB // file_bytes,
        BLOCK_BYTES // (4 * pixels.height * pixels.width if pixels else 1),
        max(len(paths) // (8 * CORES), (256 << 10) // file_bytes),  # no core waits long for the last job
    )
    return max(1, min(limits))


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            # -S skips site-packages' start-up hooks, and -P keeps the script's folder off the path.
            [sys.executable, "-S", "-P", image_decoder.__file__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for its owner. It ends when its standard input does.
        )

    def decode(self, paths: Sequence[str], rows: slice, pixels: Pixels | None) -> Decoded:
        requests, answers, complaints = self._process.stdin, self._process.stdout, self._process.stderr
        assert requests and answers and complaints  # noqa: PT018
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps([pixels, paths[rows]]).encode() + b"\n")
            requests.flush()
        if (line := answers.readline()).endswith(b"\n"):
            size, failures, remarks = json.loads(line)
            if len(content := answers.read(size)) == size:
                return Decoded(rows, content, failures, remarks)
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
