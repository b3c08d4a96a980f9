"""Storing image files as they are, one after another."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.errors import InputError
from batchwell.protocol.segments.spans import offsets_of
from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.images.files import Run
from batchwell.server.formats.images.survey import Survey
from batchwell.server.formats.tiles import Region, tiles
from batchwell.server.formats.varying import put_values
from batchwell.server.parallel import in_parallel

_RUN_BYTES = 4 << 20


def copy_files(survey: Survey, output: OutputBuffer) -> None:
    files = survey.files
    offsets = offsets_of(survey.lengths)

    def read_block(region: Region, block: NDArray[Any]) -> None:
        start, stop = region[0].start, region[0].stop
        first, end = int(offsets.searchsorted(start, "right")) - 1, int(offsets.searchsorted(stop))
        _read_files(files.paths[first:end], (offsets[first : end + 1] - start).tolist(), block.data)

    def put_run(run: Run) -> None:
        content = b"".join(file for file in run.files if isinstance(file, bytes))
        put_values(output, int(offsets[run.first]), np.frombuffer(content, np.uint8))

    if files.paths:
        output.fill(read_block, tiles([int(offsets[-1])], 1), np.dtype(np.uint8))
    else:
        in_parallel(put_run, files.runs(output.row_filter(offsets), survey.lengths.tolist(), _RUN_BYTES, files.rows))


def _read_files(paths: Sequence[str], edges: Sequence[int], block: memoryview) -> None:
    """Each file's place in the block is between two `edges`. The first and the last may stick out of it."""
    excess = bytearray(1)  # only a file that has grown reaches it
    for path, start, stop in zip(paths, edges, edges[1:], strict=False):
        skipped = max(-start, 0)
        place = block[start + skipped : stop]
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            count = os.preadv(descriptor, (place, excess) if stop <= len(block) else (place,), skipped)
        finally:
            os.close(descriptor)
        if count != len(place):
            raise InputError(f"{path}: it changed while it was read. Try again once it is written.")
