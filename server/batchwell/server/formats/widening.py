"""Serving lists under a wider shape than their own file shows, where their lengths are equal only by luck."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.server.formats.buffers import OutputBuffer
from batchwell.server.formats.interface import Array, Contents, Varying
from batchwell.server.formats.tiles import Region, shape_of
from batchwell.server.formats.varying import Shape


def list_shape(array: Array) -> Shape:
    return array.varying.shape if array.varying else array.shape[1:]


def widened(array: Array, shape: Shape) -> Array:
    """`shape` is the array's own, but with None for more of its axes."""

    def sizes() -> NDArray[np.int64]:
        own, rows = list_shape(array), array.shape[0]
        table = np.tile(np.array([size or 0 for size in own], np.int64), (rows, 1))
        if array.varying:
            table[:, [size is None for size in own]] = array.varying.sizes().reshape(rows, -1)
        return table[:, [size is None for size in shape]]

    return replace(array, shape=array.shape[:1], varying=Varying(shape, sizes), is_free_text=False)


def with_arrays(contents: Contents, wider: Mapping[str, Array]) -> Contents:
    """The contents with these widened arrays in place of their own."""
    fixed = {array.name: array.shape for array in contents.arrays if array.name in wider and not array.varying}

    def read(outputs: Mapping[str, OutputBuffer]) -> None:
        contents.read({key: _RowsBuffer(each, fixed[key]) if key in fixed else each for key, each in outputs.items()})

    return replace(contents, arrays=[wider.get(array.name, array) for array in contents.arrays], read=read)


class _RowsBuffer(OutputBuffer):
    """A buffer of values end to end, as that of a fixed array. A table's regions are unbroken stretches of it."""

    def __init__(self, values: OutputBuffer, shape: tuple[int, ...]) -> None:
        self._values, self._shape = values, shape
        self.order = tuple(range(len(shape)))

    def wants(self, region: Region) -> bool:
        row_size = math.prod(self._shape[1:])
        return self._values.wants((slice(region[0].start * row_size, region[0].stop * row_size),))

    @contextmanager
    def block(self, region: Region) -> Iterator[NDArray[Any]]:
        first = int(np.ravel_multi_index([part.start for part in region], self._shape))
        last = int(np.ravel_multi_index([part.stop - 1 for part in region], self._shape))
        assert last + 1 - first == math.prod(shape_of(region))
        with self._values.block((slice(first, last + 1),)) as block:
            yield block.reshape(shape_of(region))
