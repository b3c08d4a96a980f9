"""The sampler of a mixture: parts that take turns by their weights, each going through epochs of its own.

Turns are dealt down a Huffman tree of the weights. Of the first n turns that reach a node, its lighter branch takes n
times its share, rounded. So any turn can be computed alone. Each rounding is off by at most half a turn, of which a
part bears its share, and the weights above a part grow at least as Fibonacci's numbers do. In all, a part is never
more than 1.68 turns from its share, however many parts there are.

Users' seeds and saved states depend on all of this, so none of it may change.
"""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from batchwell.protocol.sampling.cycle import Cycle
from batchwell.protocol.sampling.order import Indices, derive_key
from batchwell.protocol.sampling.steps import Cursor
from batchwell.protocol.segments.spans import rows_of_spans

MOST_ROWS = 2**48  # in an epoch. Up to here, floats give the high word of a product exactly.

_ONE, _HALF = 2**64, 2**63
_CACHED_POSITIONS = 1 << 16  # more at once would outgrow the cache, and fewer would cost more calls


class MixedPart(NamedTuple):
    rows: int
    weight: float
    drawn: int = 0  # the rows that it had given at the mixture's `start`, over all its epochs


class _Node(NamedTuple):
    share: int  # the lighter branch's, in units of 2^-64
    lighter: "_Node | str"
    heavier: "_Node | str"

    def split(self, turns: int) -> tuple[int, int]:
        """How many of its first turns the lighter branch takes, and the fraction that is left over."""
        return divmod(turns * self.share + _HALF, _ONE)


@dataclass(frozen=True, eq=False)
class Mixed:
    """Its rows are those of the parts, numbered end to end. The turns run on from one of its epochs into the next."""

    parts: Mapping[str, MixedPart]
    length: int
    seed: int | None  # None leaves each part in its own order
    start: Cursor = Cursor(0, 0)  # noqa: RUF009  # where these weights began

    def __len__(self) -> int:
        return self.length

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixed, (self.parts, self.length, self.seed, self.start)

    def rows(self, epoch: int, positions: Indices) -> Indices:
        rows, first = np.empty_like(positions), self._turn(Cursor(epoch, 0))
        for start in range(0, len(positions), _CACHED_POSITIONS):
            some = slice(start, start + _CACHED_POSITIONS)
            rows[some] = self._deal(self._tree, first, _ranges(positions[some]))
        return rows

    def drawn(self, cursor: Cursor) -> dict[str, int]:
        """The rows that each part has given before this place, over all its epochs."""
        turns = dict(_count(self._tree, self._turn(cursor)))
        return {name: part.drawn + turns.get(name, 0) for name, part in self.parts.items()}

    @property
    def weights(self) -> dict[str, float]:
        """Of the parts that take turns."""
        return {name: part.weight for name, part in sorted(self.parts.items()) if part.weight}

    @property
    def identity(self) -> dict[str, Any]:
        """Without the weights, which a run may change."""
        return {"shuffle": self.seed is not None}

    def _turn(self, cursor: Cursor) -> int:
        return (cursor.epoch - self.start.epoch) * self.length + cursor.position - self.start.position

    def _deal(self, node: _Node | str, base: int, ranges: Indices) -> Indices:
        """The rows at some of a node's turns, which `ranges` counts from `base`.

        Consecutive turns of a node are consecutive for each branch too, so only the ends of a range are worked out.
        """
        starts, stops = ranges
        turns = np.arange(starts[0], stops[0]) if len(starts) == 1 else rows_of_spans(starts, stops - starts)
        if not len(turns):
            return turns
        if isinstance(node, str):
            first_row, cycle = self._cycles[node]
            return cycle.rows(self.parts[node].drawn + base, turns) + first_row
        lighter_base, phase = node.split(base)
        is_lighter = _low_words(turns, node.share, phase) > _HALF - 1 - node.share  # the next turn would carry
        lighter = _high_words(ranges, node.share, phase)
        rows = turns  # whose memory is in the cache
        rows[is_lighter.nonzero()] = self._deal(node.lighter, lighter_base, lighter)
        rows[(~is_lighter).nonzero()] = self._deal(node.heavier, base - lighter_base, ranges - lighter)
        return rows

    @cached_property
    def _cycles(self) -> dict[str, tuple[int, Cycle]]:
        """Each part's first row, and its epochs."""
        firsts = itertools.accumulate((part.rows for part in self.parts.values()), initial=0)
        return {
            name: (first, Cycle(part.rows, None if self.seed is None else derive_key(f"part {name!a}", self.seed)))
            for first, (name, part) in zip(firsts, self.parts.items(), strict=False)
        }

    @cached_property
    def _tree(self) -> _Node | str:
        # Names break ties, so that the order in which the parts are listed does not matter.
        heap: list[tuple[Fraction, str, _Node | str]] = [(Fraction(w), name, name) for name, w in self.weights.items()]
        heapq.heapify(heap)
        while len(heap) > 1:
            (light, name, lighter), (heavy, _, heavier) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, name, _Node(light * _ONE // (light + heavy), lighter, heavier)))
        return heap[0][2]


def _count(node: _Node | str, turns: int) -> Iterator[tuple[str, int]]:
    """How many of a node's first turns each part below it takes."""
    if isinstance(node, str):
        yield node, turns
    else:
        lighter, _ = node.split(turns)
        yield from _count(node.lighter, lighter)
        yield from _count(node.heavier, turns - lighter)


def _ranges(positions: Indices) -> Indices:
    """The starts and then the stops of the ranges that these positions are made of, in shape (2, ranges)."""
    breaks = np.flatnonzero(np.diff(positions) != 1)
    return np.stack([positions[np.append(0, breaks + 1)], positions[np.append(breaks, -1)] + 1])


def _low_words(turns: Indices, share: int, phase: int) -> Indices:
    """Of the 128 bits of `turns * share + phase`, less 2^63, since NumPy is quicker with signed integers."""
    low = turns.view(np.uint64) * np.uint64(share)
    low += np.uint64(phase ^ _HALF)
    return low.view(np.int64)


def _high_words(turns: Indices, share: int, phase: int) -> Indices:
    # Without its low word, the estimate is about a half more than the high word.
    estimate = turns * (share / _ONE) + phase / _ONE - _low_words(turns, share, phase) * (1 / _ONE)
    return np.asarray(estimate, np.int64)
