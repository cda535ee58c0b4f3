"""The built-in `RowStream`s: the orders in which the rows of one bucket and source are visited in each pass.

A stream has no state apart from caches. `row(pass_index, position)` depends only on its arguments and the seed.
"""

from __future__ import annotations

import bisect
import hashlib
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from runner.plugin import BucketRows

_MASK = 2**64 - 1
_BINS = 10


@lru_cache(maxsize=256)
def _hash_words(*seed_parts: object) -> tuple[int, ...]:
    return tuple(np.frombuffer(hashlib.blake2b(repr(seed_parts).encode()).digest(), "<u8").tolist())


def seeded_rng(*seed_parts: object) -> np.random.Generator:
    """Return a random generator whose state depends only on the arguments."""
    return np.random.Generator(np.random.PCG64(_hash_words(*seed_parts)))


def permuted_index(position: int, size: int, *seed_parts: object) -> int:
    """Return the value at `position` of a random permutation of `range(size)`, without computing the other values.

    The permutation is a Feistel network keyed by `seed_parts`. It is applied repeatedly until the result is below
    `size` (cycle walking).
    """
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(position, 1 << half_bits)
        for key in _hash_words(*seed_parts):
            mixed = (right + key) * 0x9E3779B97F4A7C15 & _MASK
            left, right = right, left ^ ((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 & _MASK) >> 64 - half_bits
        if (position := left << half_bits | right) < size:
            return position


class ShuffleStream:
    """A new random permutation of all rows in each pass."""

    def __init__(self, bucket: BucketRows) -> None:
        self._rows, self._seed = bucket.rows, (bucket.seed, bucket.number)

    def row(self, pass_index: int, position: int) -> int:
        return int(self._rows[permuted_index(position, len(self._rows), self._seed, pass_index)])


class WindowStream:
    """Shuffles the shards in each pass, and then the rows within each window of `window_shards` consecutive shards.

    All buckets of a source visit its shards in the same order.
    """

    def __init__(self, bucket: BucketRows, window_shards: int) -> None:
        self._bucket, self._window_shards = bucket, window_shards
        self._bounds = np.searchsorted(bucket.rows, [*bucket.shards, bucket.source_rows.stop])
        self._cached_pass = lru_cache(maxsize=2)(self._shuffle_shards)

    def _shuffle_shards(self, pass_index: int) -> tuple[list[int], list[int]]:
        """Return the shards in the order of this pass, and the number of rows before each."""
        bucket = self._bucket
        shards = seeded_rng(bucket.seed, bucket.source_rows.start, pass_index).permutation(len(bucket.shards))
        return shards.tolist(), [0, *np.diff(self._bounds)[shards].cumsum().tolist()]

    def row(self, pass_index: int, position: int) -> int:
        bucket, (shards, starts) = self._bucket, self._cached_pass(pass_index)
        first = (bisect.bisect(starts, position) - 1) // self._window_shards * self._window_shards
        start, stop = starts[first], starts[min(first + self._window_shards, len(shards))]
        position = start + permuted_index(position - start, stop - start, bucket.seed, bucket.number, pass_index, first)
        shard_position = bisect.bisect(starts, position) - 1
        return int(bucket.rows[self._bounds[shards[shard_position]] + position - starts[shard_position]])


class Curricular:
    """Samples rows with weights that move from the start of the table to its end as training goes on.

    Row i of n is in bin b = ⌊10 i / n⌋. In pass t of T its weight is (1 + cos(π (t / T - b / 9))) / 2. A pass samples
    `pass_size` rows by weight without replacement, by taking those with the smallest Exp(1) / weight.
    """

    def __init__(self, bucket: BucketRows, pass_size: int, passes: int) -> None:
        self._bucket, self._pass_size, self._passes = bucket, pass_size, passes
        source = bucket.source_rows
        bin_starts = [source.start - (-b * len(source) // _BINS) for b in range(_BINS + 1)]
        self._bounds = np.searchsorted(bucket.rows, bin_starts).tolist()
        self._cached_pass = lru_cache(maxsize=2)(self._draw)

    def weight(self, bin_index: int, pass_index: int) -> float:
        """Return the sampling weight of a bin's rows in this pass."""
        return (1 + np.cos(np.pi * (min(1, pass_index / self._passes) - bin_index / (_BINS - 1)))) / 2

    def _draw(self, pass_index: int) -> NDArray[Any]:
        bucket = self._bucket
        sort_keys = seeded_rng(bucket.seed, bucket.number, pass_index).standard_exponential(len(bucket.rows))
        for bin_index in range(_BINS):
            weight = self.weight(bin_index, pass_index)
            # Rows with zero weight sort last instead of being dropped, so that a pass can have any size.
            sort_keys[self._bounds[bin_index] : self._bounds[bin_index + 1]] /= max(weight, 1e-30)
        return np.argsort(sort_keys)[: self._pass_size].astype(np.uint32)

    def row(self, pass_index: int, position: int) -> int:
        return int(self._bucket.rows[self._cached_pass(pass_index)[position]])
