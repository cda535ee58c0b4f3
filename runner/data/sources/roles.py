"""From a record to a row: filters, then a cell for each of the model's roles."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from runner.data.sources.file_cells import MissingFile, file_cell
from runner.data.sources.filters import passes
from runner.data.sources.paths import Finder
from runner.data.sources.records import (
    MAX_TEXT,
    SUFFIXES,
    Part,
    Record,
    Unusable,
    Wanted,
    plain,
)
from runner.errors import UserError, listing, suggest
from runner.manifest.kinds import Column
from runner.manifest.sources import SourceSpec
from runner.storage import Location

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\ud800-\udfff]")


class Tally:
    """What became of the records that gave no row."""

    MOST_LISTED = 100_000

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        self.problems: list[str] = []
        self.unusable = 0
        self.missing_files = False
        self.filtered: dict[str, int] = {}
        self.fields: list[str] = []
        """Some of the names that were seen, and all of those that were wanted."""
        vars(self).update(stored or {})

    def add(self, other: Tally) -> None:
        self.problems += other.problems[: self.MOST_LISTED - len(self.problems)]
        self.unusable += other.unusable
        self.filtered |= {name: self.filtered.get(name, 0) + count for name, count in other.filtered.items()}
        self.fields = sorted({*self.fields, *other.fields})


class Roles:
    def __init__(self, table: str, source: SourceSpec, columns: Mapping[str, Column]) -> None:
        self._table, self._source, self._columns = table, source, columns
        self._names = {role: self._names_for(role, column) for role, column in columns.items()}
        self._needed = [role for role, column in columns.items() if column.required or role in source.columns]
        self._all_or_none = {role for role in self._needed if columns[role].may_be_absent} - source.columns.keys()
        self._strip = [re.compile(pattern) for pattern in source.strip]
        self._asked = {
            f"filters.{name}.{key}": plain(column)
            for name, rule in source.filters.items()
            for key, column in (("column", rule.column), ("per", rule.per))
            if column
        }
        files = frozenset(name for role, names in self._names.items() if columns[role].is_file for name in names)
        names = frozenset([*self._asked.values(), *(name for names in self._names.values() for name in names)])
        required = {role: self._names[role] for role in self._needed if role not in self._all_or_none}
        self.wanted = Wanted(table, required, names, files)
        self.identity = [source.dump()[key] for key in ("root", "beside", "strip", "filters")]
        self.identity += [self._names, self._needed, {role: [c.kind, c.many] for role, c in columns.items()}]

    def _names_for(self, role: str, column: Column) -> tuple[str, ...]:
        if stated := (self._source.beside[role].of if role in self._source.beside else self._source.columns.get(role)):
            return tuple(map(plain, [stated] if isinstance(stated, str) else stated))
        endings = (*SUFFIXES[column.kind], "data") if column.is_file else ("txt", "caption") if role == "text" else ()
        return tuple(dict.fromkeys((plain(column.default_name), role, *map(plain, column.other_names), *endings)))

    def rows(self, part: Part, tally: Tally) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each with the record's place. A cell is text, an Embedded or a Loose, or a list of those."""
        root = Location.of(self._source.root) if self._source.root else part.folder or part.file.parent
        finder, seen = Finder(), set[str]()
        needed = {role for role in self._needed if role not in self._all_or_none or self._has_column(part, role)}
        for record in part.read(part.file, self.wanted):
            seen.update(record.fields if len(seen) < 200 else self.wanted.names.intersection(record.fields))
            try:
                if record.problem:
                    raise Unusable(f" {record.problem}")
                if failed := self._source.filters and self._failed_filter(record):
                    tally.filtered[failed] = tally.filtered.get(failed, 0) + 1
                else:
                    yield record.where, self._cells(record, needed, root, finder)
            except Unusable as problem:
                tally.unusable += 1
                tally.missing_files |= isinstance(problem, MissingFile)
                tally.problems += [f"{record.where}{problem}"][: Tally.MOST_LISTED - len(tally.problems)]
        tally.fields = sorted(seen)

    def require_fields(self, tally: Tally) -> None:
        """A name that no record has is a mistake in the manifest, not in the rows."""
        keys = {f"columns.{role}": names for role, names in self.wanted.required.items()}
        keys |= {key: (name,) for key, name in self._asked.items()}
        mistakes = [
            f'no column "{names[0]}". {suggest(names[0], tally.fields, "It has")} See {self._table}.{key}.'
            for key, names in keys.items()
            if tally.fields and set(names).isdisjoint(tally.fields)
        ]
        if mistakes:
            raise UserError(f"{self._source.uri} cannot be used:\n{listing([*mistakes, *tally.problems[:1]])}")

    def present_in(self, record: Record) -> set[str]:
        """The roles for which the record has a field, whatever that holds."""
        return {role for role, names in self._names.items() if any(name in record.fields for name in names)}

    def _has_column(self, part: Part, role: str) -> bool:
        return any(role in self.present_in(record) for record in part.read(part.file, self.wanted))

    def _failed_filter(self, record: Record) -> str | None:
        for name, rule in self._source.filters.items():
            cell, divisor = (
                record.fields.get(plain(column), "") if column else "" for column in (rule.column, rule.per)
            )
            if cell != "" and not passes(rule, self._text(cell, rule.column), str(divisor)):
                return f"{self._table}.filters.{name}"
        return None

    def _cells(self, record: Record, needed: set[str], root: Location, finder: Finder) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for role, column in self._columns.items():
            values = [value for name in self._names[role] if (value := record.fields.get(name, "")) != ""]
            if column.many:
                values = [entry for value in values for entry in (value if isinstance(value, list) else [value])]
            if column.is_file:
                beside = self._source.beside.get(role)
                values = [file_cell(value, root, beside, finder) for value in values[: None if column.many else 1]]
            else:
                values = [text for value in values if (text := self._text(value, self._names[role][0]))]
            if values:
                cells[role] = values if column.many else values[0]
            elif role in needed:
                raise Unusable(f' has no "{self._names[role][0]}"')
        return cells

    def _text(self, value: Any, name: str) -> str:
        if not isinstance(value, str):
            if isinstance(value, list | tuple | bytes | Location):
                raise Unusable(f' has no text in "{name}", but a list or a file')
            value = str(value).lower() if isinstance(value, bool) else str(value)
        if len(value) > MAX_TEXT:
            raise Unusable(f' has more than {MAX_TEXT:,} characters in "{name}"')
        if _CONTROL.search(value):
            raise Unusable(" holds control characters")
        for pattern in self._strip:
            value = pattern.sub("", value)
        value = value.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
        return unicodedata.normalize("NFC", value.strip())
