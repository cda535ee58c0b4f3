"""How a recipe turns rows into samples.

row --each Encoder, cached or on the fly--> features --Dataset[row]--> sample --Objective.prepare--> inputs
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from runner.errors import UserError

if TYPE_CHECKING:
    from runner.data.index import Row
    from runner.data.samples import Samples

T = TypeVar("T")

Features = dict[str, Tensor]

Assets = dict[str, Any]
"""JSON that is learnt from the data and needed to use the weights: normalisation, voices, pinned encoders.

Every checkpoint holds it, and a later stage inherits it.
"""


class Skipped(Exception):
    """A valid row that the settings exclude. Such rows are counted and named by reason."""


class Unreadable(Exception):
    """A row that cannot be used. It stops the run unless `data.max_unreadable` allows it."""


class EncoderOverflow(UserError, Unreadable):
    """Features that are not finite, through the encoder's fault. Only reader version 1 leaves such a row out."""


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
    truncated: int = 0
    """If the encoder cut its input: which of its `truncations` says so, counted from 1."""


class Encoded(NamedTuple):
    features: Features
    measures: Measures


class Loaded(NamedTuple, Generic[T]):
    """A row that is decoded and ready for an encoder's network."""

    value: T
    measures: Measures = Measures()


class Encoder(ABC):
    """A frozen function of some of a row's cells. It loads its weights on first use, so a full cache needs none.

    One that gives no features still checks and measures files that the `Dataset` decodes anew for every step.
    """

    reads: tuple[str, ...]
    """The roles that it is given. An entry is keyed by their contents and by `identity`."""
    identity: Any
    """JSON that changes whenever `encode` would give something else: its weights' hash, and all preprocessing."""
    truncations: Sequence[str] = ()
    """Messages such as "The text of {rows} is cut at model.text.max_tokens = 77"."""
    fixed_shape: Measures | None = None
    """The width, height and frames of all its rows, if the settings fix those. `Measures()` if it gives no shape.

    Where buckets need a shape that is not fixed, an uncached encoder must see every row before training starts.
    """

    @abstractmethod
    def encode(self, row: Row) -> tuple[Features, Measures]:
        """It draws nothing. Of a posterior that training samples, it gives the mean and the deviation."""

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        """By name, what dropout puts in a row's place: the empty caption, a black picture of each (width, height)."""
        return {}


class BatchEncoder(Encoder, Generic[T]):
    """An encoder in two stages, so that decoding overlaps with its network, which is given many rows at once."""

    batch_size = 16
    load_gives_shape = True
    """Whether `load` knows a row's measures, so that they can be had without the network."""

    @abstractmethod
    def load(self, row: Row) -> Loaded[T]:
        """Decode and resize. This runs in a loader process: it uses no weights or device, and its result is pickled."""

    @abstractmethod
    def encode_batch(self, batch: Sequence[Loaded[T]]) -> Sequence[tuple[Features, Measures]]:
        """Shapes may differ within a batch. A row's result must not depend on the other rows, beyond rounding.

        If this raises `Skipped` or `Unreadable`, the batch is split until the row is found.
        """

    def encode(self, row: Row) -> tuple[Features, Measures]:
        return self.encode_batch([self.load(row)])[0]


class Survey(NamedTuple):
    """What is learnt from the training rows as a whole. It is cached too."""

    facts: Any
    tensors: Features


class Dataset(Protocol):
    """It may have `preview(row)`, which gives a row's caption and a `Sample` that shows it as the encoders saw it.

    `[eval.metrics]` needs `example(row)`, which gives a row's prompt and the sampler inputs that it sets.
    """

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
