"""Rows that name other rows of their source by key, and take those rows' files in place of their own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

from runner.data.sources.file_cells import MissingFile
from runner.data.sources.records import plain
from runner.plugin import Join, Record
from runner.storage import Location

Stated = tuple[Any, Location]
"""What a record states for a file, and the folder that its path starts from."""


class JoinedRows:
    """The source is read for its keys only once a row names any."""

    def __init__(
        self, join: Join, names: tuple[str, ...], records: Callable[[], Iterable[tuple[Record, Location]]]
    ) -> None:
        """`names` are those of the column that holds the files."""
        self._join, self._names, self._records = join, names, records
        self.columns = plain(join.column), plain(join.key)
        self._by_key: dict[str, Stated | None] | None = None
        self._reading = threading.Lock()

    def files_of(self, record: Record) -> list[Stated]:
        """Empty for a row that has its own file."""
        join, stated = self._join, str(record.fields.get(self.columns[0], "")).strip()
        # Without keys, a column of that name is about something else.
        if stated == join.none or not (self.columns[1] in record.fields or join.separator in stated):
            return []
        return [self._file(key.strip()) for key in stated.split(join.separator) if key.strip()]

    def _file(self, key: str) -> Stated:
        with self._reading:
            if self._by_key is None:
                self._by_key = self._read_keys()
        if (found := self._by_key.get(key)) is None:
            whose = "several rows have" if key in self._by_key else f"no row with {self._names[0]} has"
            raise MissingFile(f' names "{key[:80]}" in "{self._join.column}", which {whose} as its "{self._join.key}"')
        return found

    def _read_keys(self) -> dict[str, Stated | None]:
        """None for a key that is not unique."""
        found: dict[str, Stated | None] = {}
        for record, root in self._records():
            values = [value for name in self._names if (value := record.fields.get(name, "")) != ""]
            if values and (key := str(record.fields.get(self.columns[1], "")).strip()):
                found[key] = None if key in found else (values[0], root)
        return found
