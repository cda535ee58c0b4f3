"""How a recipe turns rows into samples.

row --each Encoder, once, cached--> features --Dataset[row]--> sample --Objective.prepare--> inputs
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from runner.data.index import Row
    from runner.data.samples import Samples

Features = dict[str, Tensor]

Assets = dict[str, Any]
"""JSON that is learnt from the data and needed to use the weights: normalisation, voices, pinned encoders.

Every checkpoint holds it, and a later stage inherits it.
"""


class Skipped(Exception):
    """A sound row that the settings exclude. Such rows are counted by reason."""


class Unreadable(Exception):
    """A row that cannot be used. It stops the run unless `data.max_unreadable` allows it."""


class Measures(NamedTuple):
    """What buckets and reports go by; 0 where it does not apply. A row has the largest that its encoders give."""

    width: int = 0
    height: int = 0
    frames: int = 0
    """The samples of a step agree in these three."""
    length: int = 0
    """What is padded to the longest in the batch."""
    source_frames: int = 0
    """The file's video frames or audio samples, before any resampling."""
    seconds: float = 0


class Encoder(ABC):
    """A frozen function of some of a row's cells. It loads its weights on first use, so a full cache needs none.

    One that gives no features still checks and measures files that the `Dataset` decodes anew for every step.
    """

    reads: tuple[str, ...]
    """The roles that it is given. An entry is keyed by their contents and by `identity`."""
    identity: Any
    """JSON that changes whenever `encode` would give something else: its weights' hash, and all preprocessing."""

    @abstractmethod
    def encode(self, row: Row) -> tuple[Features, Measures]:
        """It draws nothing. Of a posterior that training samples, it gives the mean and the deviation."""

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        """By name, what dropout puts in a row's place: the empty caption, a black picture of each (width, height)."""
        return {}


class Survey(NamedTuple):
    """What is learnt from the training rows as a whole. It is cached too."""

    facts: Any
    tensors: Features


class Dataset(Protocol):
    """It may have `preview(row)`, which gives a row's caption and a `Sample` that shows it as the encoders saw it."""

    assets: Assets
    notes: list[str]
    """What the user should know about this data."""

    def __getitem__(self, row: int) -> Any: ...

    def examples(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        """Prompts with their sampler inputs, for a `[sample]` table that gives none."""


class RowEncoder(ABC):
    encoders: Mapping[str, Encoder]
    survey_identity: Any = None
    """JSON that changes whenever `survey` would make something else of the same features."""

    def survey(self, samples: Samples) -> Survey:
        return Survey(None, {})

    @abstractmethod
    def dataset(self, samples: Samples, survey: Survey) -> Dataset: ...
