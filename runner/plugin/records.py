"""TODO(docstring)."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.media.files import READER_VERSION
from runner.storage import Location


class UnusableRecord(Exception):
    """What follows a record's place in the complaint about it."""


class EmbeddedFile(NamedTuple):
    """A file inside a shard."""

    name: str
    place: list[Any]
    """As `runner.data.files.Files.read` takes it."""
    digest: str


class Record(NamedTuple):
    where: str
    fields: Mapping[str, Any]
    """By plain name: text, an Embedded, a Location, or a list of one of these."""
    problem: str = ""
    repeats: int = 1
    ignored: bool = False
    """Whether the problem is only reported, as for a captioned file of a kind that the model does not read."""
    note: str = ""
    """What the user should know of how this record was read. Records are counted by note."""


@dataclass(frozen=True)
class ReadOptions:
    """What a reader may use to find a header, or to leave columns unread. All names are plain."""

    table: str
    """The manifest's, for messages."""
    required: Mapping[str, tuple[str, ...]]
    """By role, the names that would do."""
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
    file: Location
    read: Callable[[Location, ReadOptions], Iterator[Record]]
    stamp: str | None = None
    """For a shard: changes whenever its records do, so that it is read only once."""
    size: int = 0
    folder: Location | None = None
    """Where its paths start, if not beside it."""
    note: str = ""
    """What the user should know of how it was chosen."""
