"""Reading the arrays whose size varies from file to file, and single strings as text."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.errors import InputError
from batchwell.protocol.segments.spans import offsets_of
from batchwell.server.formats import registry
from batchwell.server.formats.buffers import ArrayBuffer, OutputBuffer
from batchwell.server.formats.interface import LONE_ARRAY, Unservable
from batchwell.server.formats.per_file import plain_npy
from batchwell.server.formats.per_file.files import SampleFiles
from batchwell.server.formats.per_file.fixed import BLOCK_BYTES, PARALLEL_ROW_BYTES
from batchwell.server.formats.varying import SampleWriter
from batchwell.server.parallel import in_parallel


class Samples(NamedTuple):
    """What each file holds for one buffer."""

    name: str  # of the array in the files
    dtype: np.dtype[Any]
    shapes: Sequence[tuple[int, ...]]


def measure_text(files: SampleFiles, name: str) -> NDArray[np.int64]:
    """The bytes of each file's string."""

    def size_in(path: str) -> int:
        text = files.open(path, [name])[1][name].text
        assert text
        assert text.varying
        with registry.wrap_read_errors(path):
            try:
                return int(text.varying.sizes()[0])
            except Unservable as reason:
                raise Unservable(f"in {path}, {reason}") from None

    return np.fromiter(map(size_in, files.paths), np.int64)


def read_varying(files: SampleFiles, wanted: Mapping[str, Samples], outputs: Mapping[str, OutputBuffer]) -> None:
    """Both mappings have the buffers' keys."""
    offsets = {key: offsets_of([math.prod(shape) for shape in each.shapes]) for key, each in wanted.items()}
    wants = {key: outputs[key].row_filter(offsets[key]) for key in wanted}
    rows = len(files.paths)
    row_bytes = sum(int(offsets[key][-1]) * each.dtype.itemsize for key, each in wanted.items()) // rows
    step = max(BLOCK_BYTES // row_bytes, 1) if row_bytes >= PARALLEL_ROW_BYTES else rows

    def read_rows(first: int) -> None:
        with ExitStack() as stack:
            writers = {key: stack.enter_context(SampleWriter(outputs[key], offsets[key][first])) for key in wanted}
            for row in range(first, min(first + step, rows)):
                keys = [key for key in wanted if wants[key](row, row + 1)]
                samples = {key: np.empty(wanted[key].shapes[row], wanted[key].dtype) for key in keys}
                if samples:
                    _read_file(files, files.paths[row], [wanted[key].name for key in keys], samples)
                for key, writer in writers.items():
                    if key in samples:
                        writer.write(samples[key])
                    else:
                        writer.skip(math.prod(wanted[key].shapes[row]))

    in_parallel(read_rows, range(0, rows, step))


def _read_file(files: SampleFiles, path: str, names: Sequence[str], samples: Mapping[str, NDArray[Any]]) -> None:
    if samples.keys() == {LONE_ARRAY} and plain_npy.try_reading(path, samples[LONE_ARRAY]):
        return
    samples = {key: sample for key, sample in samples.items() if sample.size}
    with registry.wrap_read_errors(path):
        contents, arrays = files.open(path, names)
        if any(arrays[key].shape != sample.shape for key, sample in samples.items() if key in arrays):
            raise InputError(f"{path}: it changed while it was read. Try again once it is written.")
        contents.read({key: ArrayBuffer(sample) for key, sample in samples.items()})
        for key, sample in samples.items():
            if key in arrays and (codes := files.recoding(arrays[key])) is not None:
                sample[...] = codes[sample]
