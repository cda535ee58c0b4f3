"""The built-in orders of one pass over some rows."""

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
def _keys(*parts: object) -> tuple[int, ...]:
    return tuple(np.frombuffer(hashlib.blake2b(repr(parts).encode()).digest(), "<u8").tolist())


def generator(*parts: object) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(_keys(*parts)))


def permuted(place: int, size: int, *parts: object) -> int:
    """One value of a random permutation of range(size), without the others: a Feistel network, walked until inside."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(place, 1 << half)
        for key in _keys(*parts):
            mixed = (right + key) * 0x9E3779B97F4A7C15 & _MASK
            left, right = right, left ^ ((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 & _MASK) >> 64 - half
        if (place := left << half | right) < size:
            return place


class Shuffled:
    def __init__(self, members: BucketRows) -> None:
        self._rows, self._seed = members.rows, (members.seed, members.number)

    def row(self, sweep: int, place: int) -> int:
        return int(self._rows[permuted(place, len(self._rows), self._seed, sweep)])


class Windowed:
    """The shards are shuffled, and then the rows of so many shards at a time. All buckets take the shards alike."""

    def __init__(self, members: BucketRows, width: int) -> None:
        self._members, self._width = members, width
        self._bounds = np.searchsorted(members.rows, [*members.shards, members.source_rows.stop])
        self._sweep = lru_cache(maxsize=2)(self._arrange)

    def _arrange(self, sweep: int) -> tuple[list[int], list[int]]:
        """The shards in their order, and how many rows come before each."""
        members = self._members
        shards = generator(members.seed, members.source_rows.start, sweep).permutation(len(members.shards))
        return shards.tolist(), [0, *np.diff(self._bounds)[shards].cumsum().tolist()]

    def row(self, sweep: int, place: int) -> int:
        members, (shards, starts) = self._members, self._sweep(sweep)
        first = (bisect.bisect(starts, place) - 1) // self._width * self._width
        start, stop = starts[first], starts[min(first + self._width, len(shards))]
        place = start + permuted(place - start, stop - start, members.seed, members.number, sweep, first)
        turn = bisect.bisect(starts, place) - 1
        return int(members.rows[self._bounds[shards[turn]] + place - starts[turn]])


class Curricular:
    """Row i of n lies in bin b = ⌊10 i / n⌋, and in pass t of T weighs (1 + cos(π (t / T - b / 9))) / 2.

    A pass draws by weight without replacement: it takes the rows with the smallest Exp(1) / weight.
    """

    def __init__(self, members: BucketRows, drawn: int, passes: int) -> None:
        self._members, self._drawn, self._passes = members, drawn, passes
        source = members.source_rows
        firsts = [source.start - (-b * len(source) // _BINS) for b in range(_BINS + 1)]
        self._bounds = np.searchsorted(members.rows, firsts).tolist()
        self._sweep = lru_cache(maxsize=2)(self._draw)

    def weight(self, number: int, sweep: int) -> float:
        """Of the rows in the bin with this number."""
        return (1 + np.cos(np.pi * (min(1, sweep / self._passes) - number / (_BINS - 1)))) / 2

    def _draw(self, sweep: int) -> NDArray[Any]:
        members = self._members
        times = generator(members.seed, members.number, sweep).standard_exponential(len(members.rows))
        for number in range(_BINS):
            weight = self.weight(number, sweep)
            # Rows of no weight come last, so that any portion can be met.
            times[self._bounds[number] : self._bounds[number + 1]] /= max(weight, 1e-30)
        return np.argsort(times)[: self._drawn].astype(np.uint32)

    def row(self, sweep: int, place: int) -> int:
        return int(self._members.rows[self._sweep(sweep)[place]])
