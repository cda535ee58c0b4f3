"""The index: the list of a dataset's rows, stored as one Arrow file that is memory-mapped instead of loaded.

Each row has its cells as JSON, a label for messages, and for each role a digest of the cell's contents. `indexing.py`
writes the file. This module does not import torch.
"""

from __future__ import annotations

import bisect
import itertools
import json
import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from runner.data.files import Files, IndexedFile
from runner.media.files import READER_VERSION
from runner.plugin import Row

T = TypeVar("T")

_READS_BETWEEN_RELEASES = 32


class SourceRange(NamedTuple):
    """The range of row numbers that came from one source. `table` is the source's manifest table, such as "data"."""

    table: str
    start: int
    stop: int
    validation: bool


@dataclass(frozen=True)
class Summary:
    """What indexing found. It is stored as JSON with these field names, in the cache and in each attempt of a run."""

    file: str
    """The name of the index file in the cache."""
    fingerprint: str
    """A hash of the rows' contents. The same samples give the same one at any location and in any layout."""
    rows: int
    spans: list[SourceRange]
    shards: list[int]
    """The first row of each shard. A table of standalone files counts as shards of 1,024 rows."""
    shard_bytes: int
    unusable: int
    """How many records could not be made into rows. `problems` says why."""
    problems: list[str]
    filtered: dict[str, int]
    """How many records each filter removed."""
    ignored: int = 0
    """How many files belong to no row. `ignored_files` names them, each with the reason."""
    ignored_files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, stored: dict[str, Any]) -> Summary:
        return replace(cls(**stored), spans=[SourceRange(*span) for span in stored["spans"]])


def schema(roles: Iterable[str]) -> Any:
    """Return the Arrow schema of an index with these roles."""
    digests = [(f"digest/{role}", pa.binary(16)) for role in sorted(roles)]
    return pa.schema([("cells", pa.large_string()), ("label", pa.large_string()), *digests])


def batch_keys(batch: Any, roles: Iterable[str]) -> NDArray[Any]:
    """Return a 16-byte key for each row of an Arrow batch: the XOR of the digests of these roles' cells."""
    keys = np.zeros((len(batch), 2), np.uint64)
    for role in roles:
        keys ^= np.frombuffer(batch[f"digest/{role}"].buffers()[1], np.uint64, keys.size).reshape(-1, 2)
    return keys.view("S16")[:, 0]


class Index:
    """Random access to the rows of an index file."""

    def __init__(self, path: Path, files: Files | None = None, reader_version: int = READER_VERSION) -> None:
        self._reader_version = reader_version
        with path.open("rb") as file:
            self._map, self._reads = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), 0
        reader = pa.ipc.open_file(pa.py_buffer(self._map))
        self._batches = [self._after_reading(reader.get_batch(n)) for n in range(reader.num_record_batches)]
        self._starts = [0, *itertools.accumulate(map(len, self._batches))]
        self.roles = [name.removeprefix("digest/") for name in reader.schema.names[2:]]
        self.files = files or Files()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> Row:
        def decode(cell: Any) -> Any:
            if isinstance(cell, list):
                return [*map(decode, cell)]
            if not isinstance(cell, dict):
                return cell
            if "json" in cell:
                return json.loads(cell["json"])
            return IndexedFile(cell["name"], cell["place"], cell["digest"], self.files, self._reader_version)

        return {role: decode(cell) for role, cell in json.loads(self.cell(row, "cells")).items()}

    def label(self, row: int) -> str:
        """Name the row for a message: by its first file, or else by its position in the source."""
        return self.cell(row, "label")

    def cell(self, row: int, column: str) -> Any:
        """Return a row's raw value in an Arrow column: "cells", "label" or "digest/ROLE"."""
        number = bisect.bisect(self._starts, row) - 1
        return self._after_reading(self._batches[number][column][row - self._starts[number]].as_py())

    def keys(self, roles: Sequence[str], rows: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return the hash of these roles' contents for every row, or for the given sorted `rows`."""
        bounds = self._starts if rows is None else np.searchsorted(rows, self._starts).tolist()
        keys = np.empty(bounds[-1], "S16")
        for batch, first, start, stop in zip(self._batches, self._starts, bounds, bounds[1:], strict=False):
            if start < stop:
                all_keys = self._after_reading(batch_keys(batch, roles))
                keys[start:stop] = all_keys if rows is None else all_keys[rows[start:stop] - first]
        return keys

    def _after_reading(self, value: T) -> T:
        """Return `value`, and periodically release the mapped pages. Otherwise the whole file would end up resident."""
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0:
            self._map.madvise(mmap.MADV_DONTNEED)
        return value
