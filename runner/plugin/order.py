"""What a `[data.order]` component is given, and what it builds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray


@dataclass(frozen=True)
class BucketRows:
    """The training rows of one source and bucket."""

    rows: NDArray[Any]
    """Their numbers, ascending if the order has `follows_rows`. The array is memory-mapped, so read few entries."""
    source_rows: range
    """The numbers of all the source's rows."""
    shards: Sequence[int]
    """The first row of each of the source's shards."""
    seed: int
    number: int
    """Distinguishes this stream from the run's others, for seeding."""


class RowStream(Protocol):
    """An endless order of some rows, with random access so that a resume replays nothing."""

    def row(self, sweep: int, place: int) -> int:
        """Return the row at position `place` of pass number `sweep`."""
