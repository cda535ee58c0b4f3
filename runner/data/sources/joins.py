"""Implements `Join`: a row lists the keys of other rows of its source, and uses their files instead of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

from runner.data.sources.file_cells import MissingFile
from runner.data.sources.records import normalize_name
from runner.plugin import Join, Record
from runner.storage import Location

FileField = tuple[Any, Location]
"""A record's file field, and the folder that its path is relative to."""


class JoinedRows:
    """Looks up rows' files by key. The source is scanned for its keys only when a row first refers to one."""

    def __init__(
        self, join: Join, names: tuple[str, ...], records: Callable[[], Iterable[tuple[Record, Location]]]
    ) -> None:
        """`names` are the accepted names of the column that holds the files."""
        self._join, self._names, self._records = join, names, records
        self.columns = normalize_name(join.column), normalize_name(join.key)
        self._by_key: dict[str, FileField | None] | None = None
        self._lock = threading.Lock()

    def files_of(self, record: Record) -> list[FileField]:
        """Return the files of the rows that this record refers to, or an empty list if it uses its own file."""
        join, value = self._join, str(record.fields.get(self.columns[0], "")).strip()
        # If the data has no key column, a column with the join's name probably means something else.
        if value == join.none or not (self.columns[1] in record.fields or join.separator in value):
            return []
        return [self._file(key.strip()) for key in value.split(join.separator) if key.strip()]

    def _file(self, key: str) -> FileField:
        with self._lock:
            if self._by_key is None:
                self._by_key = self._read_keys()
        if (found := self._by_key.get(key)) is None:
            whose = "several rows have" if key in self._by_key else f"no row with {self._names[0]} has"
            raise MissingFile(f' names "{key[:80]}" in "{self._join.column}", which {whose} as its "{self._join.key}"')
        return found

    def _read_keys(self) -> dict[str, FileField | None]:
        """Map each key to its row's file, or to None if several rows have that key."""
        found: dict[str, FileField | None] = {}
        for record, root in self._records():
            values = [value for name in self._names if (value := record.fields.get(name, "")) != ""]
            if values and (key := str(record.fields.get(self.columns[1], "")).strip()):
                found[key] = None if key in found else (values[0], root)
        return found
