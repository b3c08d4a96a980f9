"""Vectors whose items are objects of their own length: strings, and HDF5's variable-length arrays."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.protocol.segments.spans import offsets_of
from batchwell.server.formats.buffers import BlockFunction, OutputBuffer
from batchwell.server.formats.tiles import Region, shape_of
from batchwell.server.formats.varying import put_values, utf8

# From a block and its first row, to each row's length and all their values end to end.
Flatten = Callable[[NDArray[Any], int], tuple[Sequence[int], NDArray[Any]]]


class ObjectRows:
    """`scan` passes every block of the vector to a function. The vector may have further axes of length 1."""

    def __init__(self, rows: int, scan: Callable[[BlockFunction], None], flatten: Flatten) -> None:
        self._rows, self._scan, self._flatten = rows, scan, flatten

    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self._offsets)

    def wants(self, region: Region, output: OutputBuffer) -> bool:
        row = _first_row(region)
        return output.row_filter(self._offsets)(row, row + math.prod(shape_of(region)))

    def store(self, region: Region, block: NDArray[Any], output: OutputBuffer) -> None:
        row = _first_row(region)
        lengths, values = self._flatten(block, row)
        offsets = self._offsets[row : row + len(lengths) + 1]
        if not np.array_equal(np.diff(offsets), lengths):
            raise ValueError("it changed while it was read")
        put_values(output, int(offsets[0]), values)

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        sizes = np.zeros(self._rows, np.int64)

        def measure(region: Region, block: NDArray[Any]) -> None:
            row = _first_row(region)
            lengths, _ = self._flatten(block, row)
            sizes[row : row + len(lengths)] = lengths

        self._scan(measure)
        return offsets_of(sizes)


def flatten_text(strings: NDArray[Any], first_row: int) -> tuple[Sequence[int], NDArray[Any]]:
    encoded = [utf8(text, row) for row, text in enumerate(strings.ravel().tolist(), first_row)]
    return list(map(len, encoded)), np.frombuffer(b"".join(encoded), np.uint8)


def flatten_arrays(arrays: NDArray[Any]) -> tuple[Sequence[int], NDArray[Any]]:
    rows = arrays.ravel().tolist()
    return list(map(len, rows)), np.concatenate(rows)


def _first_row(region: Region) -> int:
    return sum(part.start for part in region)
