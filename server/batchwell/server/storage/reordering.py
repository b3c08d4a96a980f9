"""Storing a column in another order than its files hold it, as for a table that is paired with a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.server.formats.tiles import Region, tiles
from batchwell.server.planning.fields import Field


class ReorderBuffer:
    """A sink that holds the `wanted` served rows of one column, in its files' order.

    Storing each row at its place would need no such copy, but a store has a fixed cost of many microseconds.
    """

    def __init__(self, field: Field, column_index: int, wanted: range) -> None:
        column = field.columns[column_index]
        assert column.order is not None
        last = column.pieces[-1]
        order = column.order[wanted.start : wanted.stop]
        is_held = np.zeros(last.first_row + last.array.shape[last.axis], bool)
        is_held[order] = True
        self._rows = np.flatnonzero(is_held)  # of the files
        self._order = (is_held.cumsum() - 1)[order]  # the held row that each wanted one takes
        self._first_row = wanted.start
        self._stack_place = (slice(column_index, column_index + 1),) if field.is_stack else None
        shape = (1,) if field.is_stack else field.spec.shape
        self._values = np.empty((len(self._rows), *shape), field.spec.dtype.carrier)
        self.name = field.spec.name

    def wants(self, start: int, stop: int) -> bool:
        return bool(self._rows.searchsorted(start) < self._rows.searchsorted(stop))

    @contextmanager
    def block(self, name: str, region: Region) -> Iterator[NDArray[Any]]:
        rows, *within = region[:1] if self._stack_place else region
        held = slice(*self._rows.searchsorted([rows.start, rows.stop]).tolist())
        block = self._values[held, *within]
        if len(block) == rows.stop - rows.start:
            yield block
        else:
            values = np.empty((rows.stop - rows.start, *block.shape[1:]), block.dtype)
            yield values
            block[...] = values[self._rows[held] - rows.start]

    def reordered(self) -> Iterator[tuple[Region, NDArray[Any]]]:
        """Each region of the field that the column fills, with its values."""
        for rows, *within in tiles((len(self._order), *self._values.shape[1:]), self._values.itemsize):
            served = slice(self._first_row + rows.start, self._first_row + rows.stop)
            yield (served, *(self._stack_place or within)), self._values[(slice(None), *within)][self._order[rows]]
