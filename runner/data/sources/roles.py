"""From a record to a row: filters, then a cell for each of the model's roles."""

from __future__ import annotations

import base64
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from runner.data.sources.paths import Finder, Found, Outside, inside
from runner.data.sources.records import (
    MAX_FILE_BYTES,
    MAX_TEXT,
    SUFFIXES,
    Embedded,
    Part,
    Record,
    Wanted,
    content_digest,
    plain,
)
from runner.errors import UserError, listing, suggest
from runner.manifest.kinds import Column
from runner.manifest.sources import Beside, Filter, SourceSpec
from runner.storage import Location

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\ud800-\udfff]")
_LATIN = re.compile("[A-Za-z]")


class Loose(NamedTuple):
    """A file of its own, whose digest is not known yet."""

    name: str
    found: Found


class _Unusable(Exception):
    pass


class _Missing(_Unusable):
    pass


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
        self._strip = [re.compile(pattern) for pattern in source.strip]
        self._asked = {
            f"filters.{name}.{key}": plain(column)
            for name, rule in source.filters.items()
            for key, column in (("column", rule.column), ("per", rule.per))
            if column
        }
        files = frozenset(name for role, names in self._names.items() if columns[role].is_file for name in names)
        names = frozenset([*self._asked.values(), *(name for names in self._names.values() for name in names)])
        self.wanted = Wanted(table, {role: self._names[role] for role in self._needed}, names, files)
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
        for record in part.read(part.file, self.wanted):
            seen.update(record.fields if len(seen) < 200 else self.wanted.names.intersection(record.fields))
            try:
                if record.problem:
                    raise _Unusable(f" {record.problem}")
                if failed := self._source.filters and self._failed_filter(record):
                    tally.filtered[failed] = tally.filtered.get(failed, 0) + 1
                else:
                    yield record.where, self._cells(record, root, finder)
            except _Unusable as problem:
                tally.unusable += 1
                tally.missing_files |= isinstance(problem, _Missing)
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

    def _failed_filter(self, record: Record) -> str | None:
        for name, rule in self._source.filters.items():
            cell, divisor = (record.fields.get(plain(column or ""), "") for column in (rule.column, rule.per))
            if cell != "" and not _passes(rule, self._text(cell, rule.column), str(divisor)):
                return f"{self._table}.filters.{name}"
        return None

    def _cells(self, record: Record, root: Location, finder: Finder) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for role, column in self._columns.items():
            values = [value for name in self._names[role] if (value := record.fields.get(name, "")) != ""]
            if column.many:
                values = [entry for value in values for entry in (value if isinstance(value, list) else [value])]
            if column.is_file:
                beside = self._source.beside.get(role)
                values = [_file(value, root, beside, finder) for value in values[: None if column.many else 1]]
            else:
                values = [text for value in values if (text := self._text(value, self._names[role][0]))]
            if values:
                cells[role] = values if column.many else values[0]
            elif role in self._needed:
                raise _Unusable(f' has no "{self._names[role][0]}"')
        return cells

    def _text(self, value: Any, name: str) -> str:
        if not isinstance(value, str):
            if isinstance(value, list | tuple | bytes | Location):
                raise _Unusable(f' has no text in "{name}", but a list or a file')
            value = str(value).lower() if isinstance(value, bool) else str(value)
        if len(value) > MAX_TEXT:
            raise _Unusable(f' has more than {MAX_TEXT:,} characters in "{name}"')
        if _CONTROL.search(value):
            raise _Unusable(" holds control characters")
        for pattern in self._strip:
            value = pattern.sub("", value)
        value = value.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
        return unicodedata.normalize("NFC", value.strip())


def _passes(rule: Filter, text: str, divisor: str) -> bool:
    if (rule.min is not None or rule.max is not None) and (divisor or not rule.per):
        try:
            number = float(text) / float(divisor or 1)
        except (ValueError, ZeroDivisionError):
            found = f"{text[:40]} / {divisor[:40]}" if rule.per else text[:40]
            raise _Unusable(f' has "{found}" in "{rule.column}", which is no number with a decimal point') from None
        lowest, highest = -math.inf if rule.min is None else rule.min, math.inf if rule.max is None else rule.max
        if number < lowest or number > highest:
            return False
    return (
        (rule.min_length or 0) <= len(text) <= (MAX_TEXT if rule.max_length is None else rule.max_length)
        and (rule.one_of is None or text in rule.one_of)
        and text not in (rule.none_of or ())
        and (rule.matches is None or re.search(rule.matches, text) is not None)
        and (rule.lacks is None or re.search(rule.lacks, text) is None)
        and (rule.min_latin is None or len(_LATIN.findall(text)) > rule.min_latin * len("".join(text.split())))
    )


def _file(value: Any, root: Location, beside: Beside | None, finder: Finder) -> Embedded | Loose:
    if isinstance(value, Embedded) and not beside:
        return value
    if isinstance(value, list):
        return _inline_array(value)
    if isinstance(value, Location):
        root, value = root if value.uri.startswith(f"{root}/") else value.parent, value.uri
    stated = value.name if isinstance(value, Embedded) else str(value).strip()
    if len(stated) > 4096 or "\n" in stated:
        raise _Unusable(f': "{stated[:40]}…" is no path')
    try:
        if beside:
            root, stated = Location.of(beside.folder), _named_after(stated, root, beside)
        name = inside(root, stated)
    except Outside as reason:
        raise _Unusable(f": {stated} {reason}") from None
    if (found := finder.find((root / name).uri)) is None:
        raise _Missing(f": {name} does not exist in {root}")
    if found.size > MAX_FILE_BYTES:
        raise _Unusable(f": {name} is larger than {MAX_FILE_BYTES >> 30} GiB")
    return Loose(unicodedata.normalize("NFC", name), found)


def _named_after(path: str, root: Location, beside: Beside) -> str:
    parts = path.replace("\\", "/").split("/")
    if beside.marker is None:
        path = inside(root, path)
    elif beside.marker in parts:
        path = "/".join(parts[parts.index(beside.marker) :])
    else:
        raise Outside(f'lies in no folder "{beside.marker}"')
    return re.sub(r"\.[^./]*$", "", path) + beside.suffix


def _inline_array(numbers: list[Any]) -> Embedded:
    from runner.data.sources.parquet import cell_bytes

    if (data := cell_bytes(numbers)) is None:
        raise _Unusable(" has a list where one file or an even array of numbers belongs")
    return Embedded("", ["inline", base64.b64encode(data).decode()], content_digest(data))
