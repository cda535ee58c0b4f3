"""How a recipe turns rows into samples.

row --RowEncoder.encode, once, cached--> features --Dataset[row]--> sample --Objective.prepare--> inputs
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from runner.data.index import Index, Row
from runner.storage import Location

Features = dict[str, Tensor]

Assets = dict[str, Any]
"""JSON that is learnt from the data and needed to use the weights: normalisation, voices, pinned encoders.

Every checkpoint holds it, and a later stage inherits it.
"""


class Skipped(Exception):
    """A sound row that the settings exclude. Such rows are counted by reason."""


class Unreadable(Exception):
    """A row that cannot be used. It stops the run unless `data.max_unreadable` allows it."""


class Dataset(Protocol):
    assets: Assets
    notes: list[str]
    """What the user should know about this data."""

    def __getitem__(self, row: int) -> Any: ...

    def examples(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        """Prompts with their sampler inputs, for a `[sample]` table that gives none."""


class RowEncoder(Protocol):
    identity: Any
    """JSON that changes whenever `encode` would give something else."""

    def encode(self, row: Row, root: Location) -> Features: ...

    def dataset(self, index: Index, features: Callable[[int], Features], training: Sequence[int]) -> Dataset: ...


class Order(Protocol):
    def samples(self, step: int, positions: range, global_batch: int) -> list[int]:
        """Numbers below the data set's size, for any step, without visiting the steps before it."""
