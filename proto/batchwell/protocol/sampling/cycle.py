"""The order of one part of a mixture: its own epochs, end to end. Each is as `order.shuffled` gives it."""

from collections.abc import Callable

import numpy as np

from batchwell.protocol.sampling import order
from batchwell.protocol.sampling.order import Indices

_SORTED_AT_ONCE = 1 << 16  # rows, so that they stay in a core's cache


class Cycle:
    """Every row once in each epoch, without end. Safe on any thread.

    A small part with a large weight goes through thousands of epochs in one call, so those are shuffled many at a time.

    Args:
        size: The rows in an epoch.
        seed: Decides the shuffles. None leaves the rows in order.
    """

    def __init__(self, size: int, seed: int | None) -> None:
        self._size = size
        self._seed = seed
        # Each part keeps its own latest shuffle, since a mixture may have more parts than a shared cache has room for.
        self._latest: tuple[list[int], Callable[[Indices], Indices]] | None = None

    def rows(self, base: int, turns: Indices) -> Indices:
        """The rows at the turns `base + turns`, of which there is at least one."""
        size = self._size
        first_epoch, position = divmod(base, size)
        rows = turns + position
        epochs = rows // size  # NumPy divides far faster than it takes a remainder
        rows -= epochs * size
        if self._seed is None:
            return rows
        bounds = [0, *(np.flatnonzero(epochs[1:] != epochs[:-1]) + 1).tolist(), len(rows)]
        at_once = _SORTED_AT_ONCE // size if size <= order.MOST_SORTED else 1
        for first in range(0, len(bounds) - 1, at_once):
            cuts = bounds[first : first + at_once + 1]
            shuffle = self._shuffle(self._seed, [first_epoch + each for each in epochs[cuts[:-1]].tolist()])
            positions = rows[cuts[0] : cuts[-1]]
            if len(cuts) > 2:
                positions += np.repeat(np.arange(len(cuts) - 1) * size, np.diff(cuts))
            positions[:] = shuffle(positions)
        return rows

    def _shuffle(self, seed: int, epochs: list[int]) -> Callable[[Indices], Indices]:
        """The map from positions in these epochs, end to end, to rows."""
        latest = self._latest
        if latest is None or latest[0] != epochs:
            if self._size <= order.MOST_SORTED:
                latest = epochs, order.sorted_shuffles(self._size, seed, epochs).take
            else:
                latest = epochs, order.shuffle_network(self._size, seed, epochs[0]).permute
            self._latest = latest
        return latest[1]
