"""The order of an epoch: a pure function of the rows, the seed and the epoch.

Users' seeds and saved states depend on every constant here, so none of it may change. It uses only integer
arithmetic of our own, because the streams of NumPy's and torch's generators may change between versions.
"""

import functools
import hashlib

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

# Feistel rounds mix a small domain poorly, and sorting it is cheap.
MOST_SORTED = 1 << 14
_ROUND_PAIRS = 4
_LEAST_HASHED_HEIGHT = 1 << 12
_CACHED_POSITIONS = 1 << 15  # so many at once stay in a core's cache through all the rounds


def derive_key(purpose: str, *numbers: int) -> int:
    """A 64-bit key. Hashed, so that seed 0 at epoch 1 has nothing in common with seed 1 at epoch 0."""
    text = ":".join([purpose, *map(str, numbers)])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def random_bits(key: int | NDArray[np.uint64], counters: Indices) -> NDArray[np.uint64]:
    """The SplitMix64 output for each counter. Distinct counters never give equal values."""
    bits: NDArray[np.uint64] = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(key, np.uint64)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def uniform(key: int, counters: Indices) -> NDArray[np.float64]:
    """A number in [0, 1) for each counter."""
    return (random_bits(key, counters) >> np.uint64(11)) * 2.0**-53


def permute(size: int, key: int, positions: Indices) -> Indices:
    """The values at `positions` of the permutation of range(size) that `key` picks."""
    if size <= MOST_SORTED:
        return _sorted_permutation(size, key)[positions]
    return _feistel_network(size, key).permute(positions)


def shuffled(size: int, seed: int, epoch: int, positions: Indices) -> Indices:
    return permute(size, derive_key("shuffle", seed, epoch), positions)


def sorted_shuffles(size: int, seed: int, epochs: list[int]) -> Indices:
    """All of `shuffled` for each of these epochs, in shape (epochs, size), for a size that is small enough to sort."""
    assert size <= MOST_SORTED
    keys = np.array([derive_key("shuffle", seed, epoch) for epoch in epochs], np.uint64)
    return np.argsort(random_bits(keys[:, None], np.arange(size)))


def shuffle_network(size: int, seed: int, epoch: int) -> "FeistelNetwork":
    """The network behind `shuffled`, for a size that is too large to sort."""
    assert size > MOST_SORTED
    return _feistel_network(size, derive_key("shuffle", seed, epoch))


def cumulative_shares(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """What `drawn` takes in place of weights. Raises ValueError if they cannot be drawn from."""
    check_weights(weights)
    totals = np.cumsum(weights / weights.max())
    totals /= totals[-1]
    return totals


def check_weights(weights: NDArray[np.float64]) -> None:
    bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if bad.size:
        raise ValueError(f"Weights must be finite and not negative, but weight {bad[0]} is {weights[bad[0]]}.")
    if not weights.any():
        raise ValueError("All weights are zero, so no row can be drawn.")


def drawn(shares: NDArray[np.float64], seed: int, epoch: int, positions: Indices) -> Indices:
    """An independent weighted draw for each position."""
    return np.searchsorted(shares, uniform(derive_key("draw", seed, epoch), positions), side="right")


@functools.lru_cache(maxsize=64)
def _sorted_permutation(size: int, key: int) -> Indices:
    return np.argsort(random_bits(key, np.arange(size)))


class FeistelNetwork:
    """Permutes the cells of a near-square grid, shifting each column and then each row by a random amount.

    The round functions are tables of about sqrt(size) entries, which is faster than hashing every position. A few
    positions of a huge grid are hashed all the same, so that its first batch does not wait for the tables.
    """

    def __init__(self, size: int, key: int) -> None:
        self.size = size
        self.width_bits = (size - 1).bit_length() // 2
        width = 1 << self.width_bits
        self.height = -(-size // width)

        self._keys = [derive_key("round", key, number) for number in range(2 * _ROUND_PAIRS)]

    @functools.cached_property
    def rounds(self) -> list[tuple[Indices, Indices]]:
        """Each pair's shift for every column, and its mask for every row."""
        columns, rows = np.arange(1 << self.width_bits), np.arange(self.height)
        return [(self._shifts(pair, columns), self._masks(pair, rows)) for pair in range(_ROUND_PAIRS)]

    def _shifts(self, pair: int, columns: Indices) -> Indices:
        return (random_bits(self._keys[2 * pair], columns) % np.uint64(self.height)).view(np.int64)

    def _masks(self, pair: int, rows: Indices) -> Indices:
        return random_bits(self._keys[2 * pair + 1], rows).view(np.int64) & ((1 << self.width_bits) - 1)

    def _apply_by_hashing(self, values: Indices) -> Indices:
        high, low = values >> self.width_bits, values & ((1 << self.width_bits) - 1)
        for pair in range(_ROUND_PAIRS):
            high = (high + self._shifts(pair, low)) % self.height
            low ^= self._masks(pair, high)
        return high << self.width_bits | low

    def permute(self, positions: Indices) -> Indices:
        """The values at these positions of its permutation of range(size)."""
        values = np.empty(len(positions), np.int64)
        for start in range(0, len(positions), _CACHED_POSITIONS):
            values[start : start + _CACHED_POSITIONS] = self.apply(positions[start : start + _CACHED_POSITIONS])
        return self.walk_back(values)

    def apply(self, values: Indices) -> Indices:
        if self.height > _LEAST_HASHED_HEIGHT and len(values) < self.height // 4 and "rounds" not in vars(self):
            return self._apply_by_hashing(values)
        rounds, high_bits = self._repeated_tables
        high, low = values >> self.width_bits, values & ((1 << self.width_bits) - 1)
        scratch = np.empty_like(values)
        for high_shift, low_mask in rounds:  # no index is out of range, and "wrap" is the quickest mode
            high += high_shift.take(low, out=scratch, mode="wrap")
            low ^= low_mask.take(high, out=scratch, mode="wrap")
        low |= high_bits.take(high, out=scratch, mode="wrap")
        return low

    @functools.cached_property
    def _repeated_tables(self) -> tuple[list[tuple[Indices, Indices]], Indices]:
        """`apply` never takes `high` modulo the height. The tables that it indexes are repeated instead."""
        rounds = [(shift, np.tile(mask, pair + 2)) for pair, (shift, mask) in enumerate(self.rounds)]
        return rounds, np.tile(np.arange(self.height) << self.width_bits, _ROUND_PAIRS + 1)

    def walk_back(self, values: Indices) -> Indices:
        """The grid is a little larger than `size`. Follow each stray value's cycle back into range, in place."""
        strays = np.flatnonzero(values >= self.size)
        while strays.size:
            values[strays] = self.apply(values[strays])
            strays = strays[values[strays] >= self.size]
        return values

    @property
    def stray_ends(self) -> Indices:
        """Where the walk ends from `size`, `size + 1` and so on. Strays that no position leads to directly get 0."""
        following = self.apply(np.arange(self.size, self.height << self.width_bits))
        # A stray that only other strays lead to may be on a cycle with no way back.
        following[following[following >= self.size] - self.size] = 0
        return self.walk_back(following)


_feistel_network = functools.lru_cache(maxsize=16)(FeistelNetwork)
