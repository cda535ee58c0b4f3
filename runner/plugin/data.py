"""How rows of data become training samples.

row --Encoder, cached or on the fly--> features --Dataset[row]--> sample --Objective.prepare--> inputs
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from runner.errors import UserError
from runner.plugin.hooks import CheckedOverrides

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from runner.hub.assets import Assets
    from runner.plugin.sampler import GeneratedOutput

T = TypeVar("T")

Row = Mapping[str, Any]
"""Cells by role: text, a JSON value or a `File`, or a list of them for a column of `many`. Empty cells are left out."""

Features = dict[str, "Tensor"]
"""What an encoder makes of a row: CPU tensors by name."""

Example = tuple[str, dict[str, Any]]
"""A prompt, with values for those keys of `[sample]` that the manifest leaves at None."""


class SampleShape(NamedTuple):
    """A row's size, for buckets and reports. A field that does not apply is 0.

    A row with several encoders has the largest value of each field. All samples of a step have the same width, height
    and frames.
    """

    width: int = 0
    height: int = 0
    frames: int = 0
    length: int = 0
    """The size that is padded to the longest in the batch, such as a token count."""
    source_frames: int = 0
    """The file's video frames or audio samples, before any resampling."""
    seconds: float = 0
    truncated: int = 0
    """If the encoder truncated its input: which of its `truncations` says so, counted from 1."""


class EncodedRow(NamedTuple):
    """What one encoder returned for one row."""

    features: Features
    sample_shape: SampleShape


class LoadedRow(NamedTuple, Generic[T]):
    """A row that is decoded and ready for an encoder's network."""

    value: T
    sample_shape: SampleShape = SampleShape()


class Encoder(CheckedOverrides, ABC):
    """A frozen, deterministic function from a row to tensors, whose results are cached.

    Load weights on first use, so that a run with a full cache never loads them. An encoder that returns no features
    can still validate and measure files that the `Dataset` decodes again at every step.
    """

    reads: tuple[str, ...]
    """The roles of the cells that it is given. Their contents and `identity` make the cache key."""
    identity: Any
    """JSON that changes whenever `encode` would return something else: its weights' hash, and all preprocessing."""
    truncations: Sequence[str] = ()
    """Messages such as "The text of {rows} is cut at model.text.max_tokens = 77"."""
    fixed_shape: SampleShape | None = None
    """The width, height and frames of all its rows, if the settings fix them. `SampleShape()` if it has none.

    If buckets need a shape that is not fixed, an uncached encoder has to see every row before training starts.
    """

    @abstractmethod
    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        """Encode one row, or raise `Skipped` or `Unreadable`.

        It uses no randomness. For a posterior that training samples from, return the mean and the std.
        """

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        """Name the features that conditioning dropout uses, such as the empty caption's. `sizes` are the buckets'."""
        return {}


class BatchEncoder(Encoder, Generic[T]):
    """An encoder in two stages, so that decoding overlaps with a network that is given many rows at once."""

    batch_size = 16
    load_gives_shape = True
    """Whether `load` knows a row's shape, so that bucketing does not need the network."""

    @abstractmethod
    def load(self, row: Row) -> LoadedRow[T]:
        """Decode and resize one row, in a loader process. It uses no weights or device, and its result is pickled."""

    @abstractmethod
    def encode_batch(self, batch: Sequence[LoadedRow[T]]) -> Sequence[tuple[Features, SampleShape]]:
        """Encode rows whose shapes may differ. A row's result must not depend on the others, beyond rounding.

        If this raises `Skipped` or `Unreadable`, the batch is split until the row is found.
        """

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        """Run both stages on one row."""
        return self.encode_batch([self.load(row)])[0]


class BucketRange(NamedTuple):
    """The rows of one bucket and source, as a slice of `PreparedData.training` or `held_out`."""

    bucket: tuple[int, int, int, int]
    """Width, height, frames, and the number of its range of lengths."""
    source: int
    start: int
    stop: int


class RowIndex(Protocol):
    """All rows of the data, by number."""

    def __len__(self) -> int: ...

    def __getitem__(self, row: int) -> Row: ...

    def label(self, row: int) -> str:
        """Name the row for a message, by its file and line."""


class PreparedData(ABC):
    """The indexed and encoded data. Reading one row costs the same however many there are."""

    index: RowIndex
    training: NDArray[Any]
    """The numbers of the training rows, bucket after bucket."""
    held_out: NDArray[Any]
    groups: list[BucketRange]
    """Where each bucket lies in `training`."""
    held_out_groups: list[BucketRange]

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """The (width, height) of every bucket that has rows."""
        return sorted({group.bucket[:2] for group in (*self.groups, *self.held_out_groups)})

    @property
    @abstractmethod
    def fit_in_memory(self) -> bool:
        """Whether the features are so few that a dataset may keep all its samples in memory."""

    @property
    @abstractmethod
    def fully_cached(self) -> bool:
        """Whether all encoders are cached. If not, reading a row's features runs a network."""

    @abstractmethod
    def is_cached(self, encoder: str) -> bool:
        """Whether `data.cache` includes this encoder."""

    @abstractmethod
    def features(self, encoder: str, row: int) -> Features:
        """Return what the encoder of this name made of the row."""

    @abstractmethod
    def variant(self, encoder: str, name: str) -> Features:
        """Return one of the encoder's `variants`."""

    @abstractmethod
    def why_unusable(self, row: int) -> str | None:
        """Say why an uncached encoder rejects this training or held-out row. Cached ones have accepted it already."""

    def usable(self, rows: Iterable[int]) -> Iterator[int]:
        """Yield those of these training or held-out rows that no encoder rejects."""
        return (row for row in rows if self.why_unusable(row) is None)


class DatasetStats(NamedTuple):
    """Statistics over all training rows, such as normalization constants. They are cached too."""

    facts: Any
    """JSON."""
    tensors: Features


class Dataset(CheckedOverrides, ABC):
    """Maps a row's number to the sample that `Objective.prepare` is given."""

    @cached_property
    def assets(self) -> Assets:
        """JSON that is needed to use the weights. Set it in `__init__`; every checkpoint and export stores it."""
        return {}

    @cached_property
    def notes(self) -> list[str]:
        """Lines about this data that are shown to the user at the start."""
        return []

    @abstractmethod
    def __getitem__(self, row: int) -> Any:
        """Return the row's sample, without randomness."""

    def examples(self, count: int) -> list[Example]:
        """Take up to `count` prompts from the data, for a `[sample]` table that has none."""
        raise UserError("This model takes no prompts from its data. Give them in sample.prompts.")

    def example(self, row: int) -> Example | None:
        """Return a held-out row's prompt and sampler inputs. `[eval.metrics]` needs this."""
        return None

    def preview(self, row: int) -> tuple[str, GeneratedOutput] | None:
        """Return a row's caption, and a file that shows it as the encoders saw it. It is written before training."""
        return None


class DataModule(CheckedOverrides, ABC):
    """A model's data pipeline: the encoders that fill the cache, and the dataset that reads it."""

    encoders: Mapping[str, Encoder]
    """By name, which `PreparedData.features` and `data.cache` use."""
    stats_identity: Any = None
    """JSON that changes whenever `compute_stats` would make something else of the same features."""

    def compute_stats(self, data: PreparedData) -> DatasetStats:
        """Compute statistics over the training rows, once, before training."""
        return DatasetStats(None, {})

    @abstractmethod
    def dataset(self, data: PreparedData, stats: DatasetStats) -> Dataset:
        """Build the dataset. Every rank calls this."""
