"""TODO(docstring)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray


@dataclass(frozen=True)
class BucketRows:
    rows: NDArray[Any]
    """Mapped, so an order should look at few of them. They ascend if the order follows the rows."""
    source_rows: range
    shards: Sequence[int]
    """The first row of each of the source's shards."""
    seed: int
    number: int
    """Tells this stream from the run's others."""


class RowStream(Protocol):
    def row(self, sweep: int, place: int) -> int:
        """The row at this place of this pass."""
