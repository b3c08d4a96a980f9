"""Reading the arrays that have one shape in every file."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.server.formats import registry
from batchwell.server.formats.buffers import ArrayBuffer, OutputBuffer
from batchwell.server.formats.interface import LONE_ARRAY, Array
from batchwell.server.formats.per_file import plain_npy
from batchwell.server.formats.per_file.files import SampleFiles
from batchwell.server.formats.tiles import Region, whole
from batchwell.server.parallel import in_parallel

BLOCK_BYTES = 2 << 20  # smaller samples are stored a block at a time, since each store has a fixed cost
PARALLEL_ROW_BYTES = 64 << 10  # below this, threads spend their time passing the GIL back and forth
_MOST_FILES_A_BLOCK = 256


def read_fixed(files: SampleFiles, outputs: Mapping[str, OutputBuffer]) -> None:
    row_bytes = sum(math.prod(files.shapes[name]) * files.models[name].dtype.itemsize for name in outputs)
    rows = len(files.paths)
    if row_bytes > BLOCK_BYTES:
        in_parallel(partial(_read_row, files, outputs), range(rows))
        return
    step = min(BLOCK_BYTES // max(row_bytes, 1), _MOST_FILES_A_BLOCK)
    blocks = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    read_block = partial(_read_block, files, _npy_header(files), outputs)
    if row_bytes >= PARALLEL_ROW_BYTES:
        in_parallel(read_block, blocks)
    else:
        for block in blocks:
            read_block(block)


def _wanting(outputs: Mapping[str, OutputBuffer], rows: slice) -> dict[str, OutputBuffer]:
    return {name: output for name, output in outputs.items() if output.wants((rows,))}


def _read_row(files: SampleFiles, outputs: Mapping[str, OutputBuffer], row: int) -> None:
    if outputs := _wanting(outputs, slice(row, row + 1)):
        _read_file(files, files.paths[row], outputs, row)


def _read_block(files: SampleFiles, npy_header: bytes, outputs: Mapping[str, OutputBuffer], rows: slice) -> None:
    if not (outputs := _wanting(outputs, rows)):
        return
    paths = files.paths[rows]
    blocks = {name: np.empty((len(paths), *files.shapes[name]), files.models[name].dtype.carrier) for name in outputs}
    pending = plain_npy.read_alike(paths, npy_header, blocks[LONE_ARRAY]) if npy_header else range(len(paths))
    buffers = {name: ArrayBuffer(block) for name, block in blocks.items()}
    for row in pending:
        _read_file(files, paths[row], buffers, row)
    for name, block in blocks.items():
        outputs[name].put((rows, *whole(files.shapes[name])), block)


def _read_file(files: SampleFiles, path: str, outputs: Mapping[str, OutputBuffer], row: int) -> None:
    with registry.wrap_read_errors(path):
        contents, arrays = files.open(path, list(outputs))
        contents.read(
            {name: _RowBuffer(each, row, arrays[name], files.recoding(arrays[name])) for name, each in outputs.items()}
        )


def _npy_header(files: SampleFiles) -> bytes:
    """The first file's header, if it is a .npy file whose values can be stored as they lie."""
    header = plain_npy.header_bytes(files.paths[0])
    return header if header and plain_npy.parse(header).dtype == files.models[LONE_ARRAY].dtype.carrier else b""


class _RowBuffer(OutputBuffer):
    """One row of a field, as the buffer for a file's whole array. `codes` maps the file's classes to the field's."""

    def __init__(self, field: OutputBuffer, row: int, array: Array, codes: NDArray[np.int64] | None) -> None:
        self._field, self._rows, self._shape, self._codes = field, slice(row, row + 1), array.shape, codes
        self.order = tuple(range(len(array.shape)))

    @contextmanager
    def block(self, region: Region) -> Iterator[NDArray[Any]]:
        is_scalar = len(self._field.order) == 1
        with self._field.block((self._rows,) if is_scalar else (self._rows, *region)) as block:
            yield block.reshape(self._shape) if is_scalar else block[0]
            if self._codes is not None:
                block[...] = self._codes[block]
