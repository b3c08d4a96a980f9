"""Decoding images on every core.

Pillow holds the GIL for most of the time that a small image takes, so threads alone gain nothing. With workers, a
decoder that crashes, or a script that has told Pillow to accept truncated files, cannot touch the data either.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.errors import BatchwellError, InputError
from batchwell.protocol.images.jpeg_damage import LostPixels
from batchwell.protocol.images.pixels import RGB, Pixels
from batchwell.server.formats.buffers import RowFilter, every_row
from batchwell.server.formats.images import decoder
from batchwell.server.formats.images.files import ImageFiles, Run
from batchwell.server.formats.images.storing import choose_storage, pixel_bytes
from batchwell.server.formats.images.survey import Survey, survey
from batchwell.server.formats.process_pool import ProcessPool, Worker, WorkerDied
from batchwell.server.parallel import CORES, in_parallel
from batchwell.server.sources.options import ImageOptions

# A job must be long beside a round trip to its worker, and short enough for progress and cancelling.
_MOST_FILES_A_JOB = 256
_LEAST_BYTES_A_JOB, _MOST_BYTES_A_JOB = 512 << 10, 8 << 20  # of files and pixels together


class Decoded(NamedTuple):
    rows: slice
    pixels: memoryview  # valid until `take` returns
    failures: list[tuple[int, str, str]]  # the row, the exception's class and its message
    remarks: dict[str, int]  # how many images each applies to


def decode_all(
    shard: Survey,
    pixels: Pixels | None,
    sizes: NDArray[np.int64],
    take: Callable[[Decoded], None],
    wants: RowFilter = every_row,
) -> None:
    """Hand runs of images of these `sizes` to `take`, from several threads. With no `pixels`, only try them."""
    costs = shard.lengths + sizes.prod(axis=1) * (pixel_bytes(pixels.type) if pixels else 0)
    share = int(costs.sum()) // (8 * CORES)  # no core waits long for the last job
    job_bytes = min(max(share, _LEAST_BYTES_A_JOB), _MOST_BYTES_A_JOB)

    def decode(run: Run) -> None:
        with pool.worker() as worker:
            take(_decode(worker, shard.files, run, pixels, sizes[run.rows].tolist()))

    # -S skips Python's start-up hooks.
    with contextlib.closing(ProcessPool(decoder.__file__, max(job_bytes, int(costs.max())), flags=("-S",))) as pool:
        in_parallel(decode, shard.files.runs(wants, costs.tolist(), job_bytes, _MOST_FILES_A_JOB))


def find_undecodable(files: ImageFiles, options: ImageOptions | None = None) -> tuple[Survey, dict[int, str]]:
    """The cause for each bad row. The number of rows is fixed before any is stored, so this is a pass of its own.

    Where a folder's `options` give it a fixed shape, a JPEG whose pixels run out keeps its row, as in release 0.1.
    """
    shard = survey(files)
    failures: list[tuple[int, str, str]] = []
    decode_all(shard, None, shard.sizes, lambda done: failures.extend(done.failures))
    causes = {row: why for row, kind, why in failures if kind != LostPixels.__name__} | shard.failures
    sizes = np.delete(shard.sizes, list(causes), axis=0)
    if options and len(sizes) and choose_storage([RGB], sizes, options).layout == "fixed":
        return shard, causes
    return shard, {row: why for row, _, why in failures} | causes


def _decode(worker: Worker, files: ImageFiles, run: Run, pixels: Pixels | None, sizes: list[list[int]]) -> Decoded:
    places: list[Any] = []
    end = len(worker.buffer)  # contents go to the buffer's end, and pixels come back at its start
    for file in run.files:
        if isinstance(file, bytes):
            end -= len(file)
            worker.buffer[end : end + len(file)] = file
        places.append(file if isinstance(file, str) else (end, end + len(file)))
    try:
        size, failures, remarks = worker.call([pixels, places, sizes])
    except WorkerDied as death:
        if death.last_error:
            raise BatchwellError(f"{sys.executable} could not start an image decoder: {death.last_error}") from None
        raise InputError(
            f"The image decoder died (status {death.status}) on one of the files from {files.label(run.first)} to "
            f"{files.label(run.rows.stop - 1)}. One of them may be corrupt, or memory may have run out."
        ) from None
    failures = [(run.first + index, kind, cause) for index, kind, cause in failures]
    return Decoded(run.rows, worker.buffer[:size], failures, remarks)
