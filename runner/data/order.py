"""Which sample stands at each position of each step, and which are held out."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from runner.errors import UserError


class Shuffled:
    """Epochs laid end to end, so a step may span two of them and no sample is ever dropped."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._permutation = lru_cache(maxsize=2)(self._permute)

    def _permute(self, epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng([epoch, self._seed]).permutation(self._size)

    def samples(self, step: int, positions: range, global_batch: int) -> list[int]:
        places = (divmod(step * global_batch + position, self._size) for position in positions)
        return [int(self._permutation(epoch)[place]) for epoch, place in places]


def split(rows: Sequence[int], labels: Sequence[str], share: float) -> tuple[list[int], list[int]]:
    """(training, held out), chosen by a hash of each row's label: neither the seed nor the rows' order moves it."""
    if not share:
        return list(rows), []
    count = max(1, round(share * len(rows)))
    if count >= len(rows):
        raise UserError(f"data.held_out = {share} leaves none of the {len(rows)} usable rows for training.")
    hashes = [hashlib.sha256(label.encode()).digest() for label in labels]
    held_out = {row for _, row in sorted(zip(hashes, rows, strict=True))[:count]}
    return [row for row in rows if row not in held_out], sorted(held_out)
