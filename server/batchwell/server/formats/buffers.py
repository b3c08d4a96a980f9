"""The buffers that a reader is handed to fill, one for each array.

An array may be larger than host memory, on its way to a GPU or a disk. So a reader never sees the whole buffer,
only one block of it at a time. In host memory a block is the segment itself, and nothing is copied twice.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.server.formats.tiles import Region, copy, shape_of
from batchwell.server.parallel import in_parallel

BlockFunction = Callable[[Region, NDArray[Any]], None]
RowFilter = Callable[[int, int], bool]  # whether any row is wanted from the first number up to the second


def every_row(start: int, stop: int) -> bool:
    return True


class OutputBuffer(ABC):
    """Where one array's values go. Write every element that it `wants` once, in any order, from any thread.

    A region has explicit bounds for every axis. Keep it to about `BLOCK_BYTES`, as `tiles` does. Every method raises
    if the load has been cancelled: let that pass.
    """

    order: tuple[int, ...]  # the array's axes as they will lie in memory, slowest first

    @abstractmethod
    def block(self, region: Region) -> AbstractContextManager[NDArray[Any]]:
        """An array to fill with this region, stored when the `with` ends. It may have any strides."""

    def wants(self, region: Region) -> bool:
        """Whether any of these values is kept. A server drops those outside its part.

        A reader may skip a region that is not wanted, and need not. The region may leave out its trailing axes.
        """
        return True

    def wanted(self, regions: Iterable[Region]) -> Iterator[Region]:
        return filter(self.wants, regions)

    def row_filter(self, offsets: NDArray[np.int64] | None = None) -> RowFilter:
        """`wants` for spans of the first axis, or of the samples that start at `offsets` on it."""
        if offsets is None:
            return lambda start, stop: self.wants((slice(start, stop),))
        return lambda start, stop: self.wants((slice(int(offsets[start]), int(offsets[stop])),))

    @contextmanager
    def contiguous_block(self, region: Region, dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
        """Like `block`, but C-contiguous and of exactly `dtype`. That costs a copy only where the block is not."""
        with self.block(region) as block:
            if block.dtype == dtype and block.flags.c_contiguous:
                yield block
            else:
                values = np.empty(block.shape, dtype)
                yield values
                copy(block, values)

    def fill(self, read_into: BlockFunction, regions: Iterable[Region], dtype: np.dtype[Any]) -> None:
        """Call `read_into` with each wanted region and its contiguous block, on every core."""

        def fill_region(region: Region) -> None:
            with self.contiguous_block(region, dtype) as block:
                read_into(region, block)

        in_parallel(fill_region, self.wanted(regions))

    def put(self, region: Region, values: NDArray[Any]) -> None:
        """Store values that are in memory already."""
        with self.block(region) as block:
            copy(block, values)


class TransposedBuffer(OutputBuffer):
    """Another buffer with its axes reversed."""

    def __init__(self, buffer: OutputBuffer) -> None:
        self._buffer = buffer
        self.order = tuple(len(buffer.order) - 1 - axis for axis in buffer.order)

    @contextmanager
    def block(self, region: Region) -> Iterator[NDArray[Any]]:
        with self._buffer.block(region[::-1]) as block:
            yield block.T

    def wants(self, region: Region) -> bool:
        return len(region) < len(self.order) or self._buffer.wants(region[::-1])


class ScanBuffer(OutputBuffer):
    """Stores nothing, and passes each filled block to `visit`."""

    def __init__(
        self,
        visit: BlockFunction,
        dtype: np.dtype[Any],
        order: Iterable[int],
        wants: Callable[[Region], bool] = lambda _: True,
    ) -> None:
        self._wants = wants
        self._visit = visit
        self._dtype = dtype
        self.order = tuple(order)

    @contextmanager
    def block(self, region: Region) -> Iterator[NDArray[Any]]:
        values = np.empty(shape_of(region), self._dtype)
        yield values
        self._visit(region, values)

    def wants(self, region: Region) -> bool:
        return self._wants(region)


class ArrayBuffer(OutputBuffer):
    """An array in memory."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values
        self.order = tuple(range(values.ndim))

    @contextmanager
    def block(self, region: Region) -> Iterator[NDArray[Any]]:
        yield self._values[region]
