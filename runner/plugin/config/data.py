"""`[data]`: the keys that every data source and every sample order has."""

from __future__ import annotations

import re
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from runner.errors import suggest
from runner.media.files import READER_VERSION
from runner.plugin.config.launch import Size
from runner.plugin.config.spec import (
    BelowOne,
    Component,
    ConfigErrors,
    LegacyDefault,
    NonNegativeInt,
    Operational,
    PositiveFloat,
    PositiveInt,
    Proportion,
    Spec,
    Uri,
)

if TYPE_CHECKING:
    from runner.plugin.config.manifest import Manifest
    from runner.plugin.order import BucketRows, RowStream
    from runner.plugin.records import SourcePart


PRIOR_ROLE = "from_prior_source"
"""A model that declares an optional column of this role gets a cell in it for the rows of a source with `prior`."""
_MIX_WIDE_KEYS = (
    *("mix", "held_out", "order", "buckets", "repeat", "max_unreadable", "workers", "local_cache"),
    *("cache", "checksums"),
)
_REPEATS_HINT = "To show a source's rows N times an epoch, set num_repeats. For more passes, raise train.epochs."


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"expected a regular expression ({error})") from None
    return pattern


Regex = Annotated[str, AfterValidator(_compiles)]
Pixels = Annotated[int, Field(ge=1, le=2**14)]
"""A width or height."""


class OrderSpec(Component):
    """Base class of `[data.order]`."""

    kind: ClassVar[str] = "order"
    default_type = "shuffle"
    follows_rows: ClassVar[bool] = True
    """Whether the order of the table's rows matters. If not, it is given the rows sorted by their contents."""
    follows_shards: ClassVar[bool] = False
    """Whether it reads one shard after another, so that downloading whole shards pays off."""

    def drawn(self, rows: int) -> int:
        """Return how many samples one pass over this many rows has."""
        return rows

    @abstractmethod
    def build(self, members: BucketRows, passes: int) -> RowStream:
        """Build the order of one source's and bucket's rows, over which the run makes `passes` passes."""


class Filter(Spec):
    """Keeps the rows whose cell meets every condition given here. A row without that cell is kept too."""

    column: str
    per: str | None = None
    """A second column to divide the number by, as for an aspect ratio."""
    min: float | None = None
    max: float | None = None
    min_length: NonNegativeInt | None = None
    max_length: NonNegativeInt | None = None
    one_of: list[str] | None = None
    none_of: list[str] | None = None
    matches: Regex | None = None
    lacks: Regex | None = None
    min_latin: Proportion | None = None
    """The letters a to z must make up more than this fraction of the characters other than spaces."""

    def check_conditions(self, manifest: Manifest) -> ConfigErrors:
        if all(value is None for key, value in self.dump().items() if key not in ("column", "per")):
            yield "column", "has no condition, so the filter would do nothing. Give min, max, one_of or another."
        if self.per and self.min is None and self.max is None:
            yield "per", "would do nothing without min or max."


class SidecarFile(Spec):
    """A file that is named after another column's file: FOLDER/(that path from MARKER on, without extension)SUFFIX."""

    of: str
    marker: str | None = None
    folder: Uri
    suffix: Annotated[str, Field(pattern=r"^[^/\\]*$")]


class Buckets(Spec):
    """`[data.buckets]`. Each step takes its samples from one bucket. Without `sizes` or `base`, the model decides."""

    lengths: list[PositiveInt] = Field(default_factory=list)
    """For samples that are padded to the longest in the batch: each bucket's upper bound, in the model's frames."""
    frames: list[PositiveInt] = Field(default_factory=list)
    """Frame counts. A video is cut to the largest one that it is long enough for."""
    sizes: list[Annotated[list[Pixels], Field(min_length=2, max_length=2)]] = Field(default_factory=list)
    """[width, height] pairs. An image goes to the one with the nearest aspect ratio."""
    base: Annotated[int, Field(ge=16, le=4096)] | None = None
    """Instead of `sizes`: generates sizes with an area of about base², and aspect ratios up to 4:1."""
    stride: Annotated[int, Field(ge=4, le=256)] | None = None
    """The sides of those sizes are multiples of this. The default is 16 below a base of 540, else 32."""

    def all_sizes(self) -> list[tuple[int, int]]:
        """Return every bucket's (width, height)."""
        if self.base is None:
            return [(width, height) for width, height in self.sizes]
        stride = self.stride or (16 if self.base < 540 else 32)
        cells, sizes = max(1, round((self.base / stride) ** 2)), []
        width, height = cells, 1
        while width:
            if max(width, height) <= 4 * min(width, height):
                sizes.append((width * stride, height * stride))
            width, height = (width, height + 1) if width * (height + 1) <= cells else (width - 1, height)
        return sizes

    def size_for(self, width: int, height: int) -> tuple[int, int] | None:
        """Return the size with the nearest aspect ratio, or None if no sizes are set."""
        return min(self.all_sizes(), key=lambda size: abs(size[0] / size[1] - width / height), default=None)

    def frames_for(self, available: int) -> int | None:
        """Return the frame count for a video with `available` frames, or None if it is too short for every bucket."""
        return max((count for count in self.frames if count <= available), default=None) if self.frames else available

    def check_sizes(self, manifest: Manifest) -> ConfigErrors:
        if self.base and self.sizes:
            yield "base", "data.buckets.sizes is set too. Keep one."
        if self.stride and not self.base:
            yield "stride", "would do nothing without base."

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        for key, kind in (("lengths", "length"), ("frames", "frames"), ("sizes", "size"), ("base", "size")):
            if getattr(self, key) and kind not in manifest.model.buckets_by:
                yield key, f'would do nothing, since the samples of a "{manifest.model.type}" model have no {kind}.'


class DataSource(Component):
    """Base class of `[data]` and `[data.mix.NAME]`: where the rows are, and how they are selected."""

    kind: ClassVar[str] = "source"
    default_type = "auto"
    key_hints: ClassVar[dict[str, str]] = dict.fromkeys(("repeats", "n_repeats"), _REPEATS_HINT)

    uri: Uri
    files: str | None = None
    """A glob pattern that selects the folder's tables or shards."""
    root: Uri | None = None
    """The folder that the table's paths start from, and must stay inside. By default the table's own folder."""
    columns: dict[str, str | Annotated[list[str], Field(min_length=1)]] = Field(default_factory=dict)
    """The column for each role, if it is not the default. From a list, the first that is not empty is used."""
    header: Annotated[Annotated[list[str], Field(min_length=1)] | None, LegacyDefault(None)] = None
    """The column names, for a table that has no header row."""
    quoting: Annotated[bool | Literal["auto"], LegacyDefault("auto")] = "auto"
    """Whether a double quote encloses a table's cell, as in CSV, or is an ordinary character."""
    caption: Annotated[Annotated[str, Field(pattern=r"\S")] | None, LegacyDefault(None)] = None
    """The default text for rows that have none."""
    folder_repeats: Annotated[bool, LegacyDefault(True)] = True
    """Whether images and videos in a folder named like 10_name repeat 10 times an epoch, as in kohya's trainer."""
    num_repeats: Annotated[Annotated[int, Field(ge=1, le=1000)], LegacyDefault(1)] = 1
    """How many times each of this source's training rows appears in an epoch."""
    prior: Annotated[bool, LegacyDefault(False)] = False
    """Whether this source holds the class images for prior preservation."""
    beside: dict[str, SidecarFile] = Field(default_factory=dict)
    """By role, sidecar files that are found from another column's path."""
    strip: list[Regex] = Field(default_factory=list)
    """Regular expressions whose matches are removed from every text."""
    filters: dict[str, Filter] = Field(default_factory=dict)
    take: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The fraction of the rows to use."""
    take_from: Literal["anywhere", "start"] = "anywhere"
    validation: Uri | None = None
    """A separate validation set in the same format. All of its rows are held out."""
    weight: PositiveFloat | None = None
    """In a mix: this source's share of the samples, relative to the other sources' weights."""

    mix: dict[str, DataSource] = Field(default_factory=dict)
    held_out: BelowOne = 0.0
    """The fraction of the rows that is kept out of training, for `[eval]`."""
    order: OrderSpec = Field(default_factory=OrderSpec.of)
    buckets: Buckets = Field(default_factory=Buckets)
    repeat: PositiveInt = 1
    """Each sample appears this many times in its step, with different noise."""
    max_unreadable: NonNegativeInt = 0
    """How many unreadable rows may be left out before the run fails."""
    workers: Operational[Annotated[int, Field(ge=0, le=256)]] = 0
    """Loader processes for each rank. With 0, the rank prepares its own batches."""
    local_cache: Operational[Size] = "20Gi"
    """The disk space that each node may use for remote shards, in its temporary folder."""
    cache: Annotated[bool | list[str], LegacyDefault(True)] = True
    """Whether the frozen encoders' outputs are cached, or the names of those that are. The rest run on the fly."""
    checksums: Annotated[bool | Literal["auto"], LegacyDefault("auto")] = "auto"
    """Whether a file is identified by a checksum of its contents, or by its name and size."""
    reader_version: Annotated[Literal[1, 2, 3], LegacyDefault(1)] = READER_VERSION
    """The version of the rules for reading and decoding rows. A run keeps the one that it started with."""

    @abstractmethod
    def parts(self) -> list[SourcePart]:
        """List the tables or shards at `uri`, in order. This must not import torch."""

    def sources(self) -> dict[str, DataSource]:
        """Return this source and those of its mix, by the names of their manifest tables."""
        return {"data": self, **{f"data.mix.{name}": self.mix[name] for name in sorted(self.mix)}}

    @property
    def has_held_out(self) -> bool:
        """Whether there are rows for `[eval]`."""
        return bool(self.held_out or any(source.validation for source in self.sources().values()))

    def check_roles(self, manifest: Manifest) -> ConfigErrors:
        roles = manifest.model.columns()
        for table, names in (("columns", self.columns), ("beside", self.beside)):
            for role in names:
                if role not in roles:
                    yield f"{table}.{role}", f"this model reads no such column. {suggest(role, roles)}"
                elif table == "beside" and not roles[role].is_file:
                    yield f"beside.{role}", "is text, not a file."

    def check_mix(self, manifest: Manifest) -> ConfigErrors:
        for name, source in self.mix.items():
            usual = DataSource.of(uri=source.uri)
            for key in _MIX_WIDE_KEYS:
                if getattr(source, key) != getattr(usual, key):
                    yield f"mix.{name}.{key}", f"applies to the whole mix. Set data.{key}."
            # A source that does not set it has the default of the release that stored it, which is 2 or later.
            if source.reader_version == 1 and self.reader_version != 1:
                yield f"mix.{name}.reader_version", f"must equal data.reader_version, which is {self.reader_version}."
            if (source.weight is None) != (self.weight is None):
                key = f"mix.{name}.weight" if source.weight is None else "weight"
                yield key, "is missing. Give every source of the mix a weight, or none."

    def check_caption(self, manifest: Manifest) -> ConfigErrors:
        if self.caption and "text" not in manifest.model.columns():
            yield "caption", "would do nothing, since this model reads no text."

    def check_prior(self, manifest: Manifest) -> ConfigErrors:
        if self.prior and PRIOR_ROLE not in manifest.model.columns():
            yield "prior", "would do nothing, since this model has no prior preservation."

    def check_checksums(self, manifest: Manifest) -> ConfigErrors:
        if self.checksums is False and self.cache is not False:
            yield "checksums", "the cache finds its entries by checksum. Remove this key, or set data.cache = false."

    def check_reader_version(self, manifest: Manifest) -> ConfigErrors:
        usual = DataSource.of(uri=self.uri)
        for key in ("header", "quoting", "caption", "cache") if manifest.data.reader_version == 1 else ():
            if getattr(self, key) != getattr(usual, key):
                yield key, f"needs data.reader_version = {READER_VERSION}."

    def check_alone(self, manifest: Manifest) -> ConfigErrors:
        if self.weight and not manifest.data.mix:
            yield "weight", "would do nothing without another source in [data.mix.NAME]."
        if self.take == 1 and self.take_from != "anywhere":
            yield "take_from", "would do nothing without take."

    def check_repeat(self, manifest: Manifest) -> ConfigErrors:
        train = manifest.train
        if self.repeat > 1 and train.global_batch % (self.repeat * train.micro_batch):
            yield "repeat", f"found {self.repeat}, which does not divide a step's {train.micro_batches} micro-batches."
