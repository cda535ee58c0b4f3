"""What a data source yields: its files as parts, and each part's rows as records."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.media.files import READER_VERSION
from runner.storage import Location


class UnusableRecord(Exception):
    """A record that cannot become a row. The message completes a sentence that starts with the record's location."""


class EmbeddedFile(NamedTuple):
    """A file inside a shard."""

    name: str
    place: list[Any]
    """Its location, as the arguments of `runner.data.files.Files.read`."""
    digest: str


class Record(NamedTuple):
    """One row as it was read, before filters and before any column has a role."""

    where: str
    """Its location, for messages, such as a file and a line."""
    fields: Mapping[str, Any]
    """By normalized column name: text, an `EmbeddedFile`, a `Location`, or a list of one of these."""
    problem: str = ""
    """Why it is unusable, if it is."""
    repeats: int = 1
    ignored: bool = False
    """Whether the problem is only reported, as for a captioned file of a kind that the model does not read."""
    note: str = ""
    """What the user should know of how this record was read. Records are counted by note."""


@dataclass(frozen=True)
class ReadOptions:
    """What the model needs, so that a reader can find a header and skip unused columns. Names are normalized."""

    table: str
    """The source's table in the manifest, for messages."""
    required: Mapping[str, tuple[str, ...]]
    """By role, the column names that are accepted."""
    names: frozenset[str]
    files: frozenset[str]
    kinds: tuple[str, ...] = ()
    """The kinds of file that are found by their extension, since the manifest names no column for them."""
    verbatim: bool = False
    """Whether some column keeps its leading and trailing spaces."""
    header: tuple[str, ...] | None = None
    quoting: bool | str = "auto"
    folder_repeats: bool = True
    checksums: bool = True
    version: int = READER_VERSION
    optional_text: bool = False
    """Whether a file without a caption makes a row."""


@dataclass(frozen=True)
class SourcePart:
    """One table or shard of a source, with the function that reads it."""

    file: Location
    read: Callable[[Location, ReadOptions], Iterator[Record]]
    stamp: str | None = None
    """For a shard: a value that changes whenever its records do, so that it is indexed only once."""
    size: int = 0
    folder: Location | None = None
    """The folder that its relative paths start from, if not its own."""
    note: str = ""
    """What the user should know of how it was chosen."""
