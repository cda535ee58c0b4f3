"""Reads a delimited table (CSV, TSV and the like), as saved by hand or by a spreadsheet. Every cell stays text."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from runner.data.sources import corpora
from runner.data.sources.quoting import merges_rows, was_written_with_quoting, with_lines
from runner.data.sources.records import normalize_name
from runner.errors import UserError, listing, suggest
from runner.plugin import ReadOptions, Record
from runner.storage import Location

_DELIMITERS = ",;\t|"
_USUALLY_UNQUOTED = "\t|"
_HEADER_SEARCH_ROWS = 20
_MAX_LINE_LENGTH = 1 << 22
csv.field_size_limit(_MAX_LINE_LENGTH)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_FILE_NAME = re.compile(r"[^.]\.[A-Za-z]\w{1,10}$")


class _Header(NamedTuple):
    delimiter: str
    line: int
    """The header's line number, or 0 for a table without a header row."""
    names: list[str]
    fields: Callable[[Mapping[str, str]], Mapping[str, Any]] | None = None
    """For the table of a known corpus, converts a row's cells to the record's fields."""


class _Row(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]


def read_table(file: Location, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each row, after detecting the delimiter, the header row and the quoting."""
    first_lines = list(itertools.islice(_lines(file), 10 * _HEADER_SEARCH_ROWS))
    delimiter, header_line, header, fields_of = _find_header(file, first_lines, options)
    if duplicates := [name for name, count in Counter(header).items() if count > 1 and name in options.names]:
        raise UserError(f'{file} cannot be used: its header names "{duplicates[0]}" twice.')
    width = max((i + 1 for i, name in enumerate(header) if name), default=0)
    auto_quoting, quoted = options.quoting == "auto" and options.version > 1, bool(options.quoting)
    if auto_quoting and delimiter in _USUALLY_UNQUOTED and not (header_line and '"' in first_lines[header_line - 1]):
        quoted = was_written_with_quoting(itertools.islice(_lines(file), header_line, None), delimiter, width)
    files = [number for number, name in enumerate(header) if name in options.files]
    too_many = f'has more cells than the header. Put text with "{delimiter}" in quotes'
    for line, cells, lines in _rows(file, _lines(file), delimiter, options, quoted=quoted, strict=True):
        if line <= header_line or all(normalize_name(cell) == name for cell, name in zip(cells, header, strict=False)):
            continue
        if auto_quoting and len(lines) > 1 and any(merges_rows(lines, delimiter, column) for column in files):
            raise UserError(
                f'{file}, line {line}: a " opens a cell that runs over the next {len(lines) - 1} lines, which look '
                f"like rows. If they are, set {options.table}.quoting = false; if not, set it to true."
            )
        fields, note = dict(zip(header, cells, strict=False)), ""
        if auto_quoting and not quoted and '"' in lines[0] and any(c[:1] == c[-1:] == '"' for c in cells):
            note = f"the quotation marks around a cell were kept as text ({options.table}.quoting)"
        problem = too_many if any(map(str.strip, cells[width:])) else ""
        yield Record(f"{file.name} line {line}", fields_of(fields) if fields_of else fields, problem, note=note)


def _lines(file: Location) -> Iterator[str]:
    with io.TextIOWrapper(file.open(), "utf-8-sig", "surrogateescape") as text:
        for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE_LENGTH), ""), 1):
            if not line.isascii() and _NOT_UTF8.search(line):
                raise UserError(f'{file}, line {number}, is not UTF-8 text. Save it as "CSV UTF-8".')
            if len(line) == _MAX_LINE_LENGTH:
                raise UserError(f"{file}, line {number}, is longer than {_MAX_LINE_LENGTH:,} characters.")
            yield line


def _rows(
    file: Location, lines: Iterable[str], delimiter: str, options: ReadOptions, *, quoted: bool, strict: bool
) -> Iterator[_Row]:
    dialect = {"skipinitialspace": not options.verbatim, "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE}
    line = 1
    try:
        for cells, raw_lines in with_lines(lines, delimiter=delimiter, strict=strict, **dialect):
            if any(stripped := [cell.strip() for cell in cells]):
                yield _Row(line, cells if options.verbatim else stripped, raw_lines)
            line += len(raw_lines)
    except csv.Error as error:
        if strict:
            hint = 'A cell that begins with " must end with it, and a " inside is written twice.'
            other = f" If the table has no quoting, set {options.table}.quoting = false." if options.version > 1 else ""
            raise UserError(f"{file}, line {line}: {error}. {hint}{other}") from None


def _find_header(file: Location, first_lines: list[str], options: ReadOptions) -> _Header:
    """Find the first row that names all required columns, trying each delimiter."""

    def first_rows(delimiter: str, quoted: bool) -> list[_Row]:
        return list(
            itertools.islice(
                _rows(file, first_lines, delimiter, options, quoted=quoted, strict=False), _HEADER_SEARCH_ROWS
            )
        )

    candidates = [
        _Header(delimiter, row.line, [normalize_name(cell) for cell in row.cells])
        for delimiter in _DELIMITERS
        for row in first_rows(delimiter, bool(options.quoting))
    ]
    if not candidates:
        raise UserError(f"{file} is empty.")
    best = max(
        candidates, key=lambda found: (-len(_missing_roles(options, found.names)), -found.line, len(found.names))
    )
    # Captions often contain commas, so the rarer delimiters are tried first.
    tables = {d: [row.cells for row in first_rows(d, d not in _USUALLY_UNQUOTED)] for d in "\t|;,"}
    if options.header:
        names = list(options.header)
        delimiter = max(tables, key=lambda d: sum(len(cells) == len(names) for cells in tables[d]))
        best = _Header(delimiter, 0, names)
    elif options.version > 1 and _missing_roles(options, best.names):
        if "audio" in options.kinds and corpora.is_common_voice(best.names):
            return best._replace(fields=partial(corpora.common_voice_fields, file.parent))
        best = _without_header(file, tables, options) or best
    if not best.fields:
        require_columns(file, options, best.names)
    return best


def _without_header(file: Location, tables: Mapping[str, list[list[str]]], options: ReadOptions) -> _Header | None:
    """Infer the columns of a table that has no header row. Return None unless the first row is clearly a sample."""
    delimiter, rows = next(((d, rows) for d, rows in tables.items() if rows and len(rows[0]) > 1), ("", [[]]))
    if "audio" in options.kinds and delimiter == "|" and corpora.is_ljspeech(file.parent, rows):
        return _Header(delimiter, 0, corpora.LJSPEECH_HEADER, partial(corpora.ljspeech_fields, file.parent))
    first = [cell.strip() for cell in rows[0]]
    if not (delimiter == "|" or any(map(_FILE_NAME.search, first))) or not options.names.isdisjoint(
        map(normalize_name, first)
    ):
        return None
    default_names = sorted(
        (names[0] for names in options.required.values()), key=lambda name: name not in options.files
    )
    if len(first) == len(default_names) == 2 and default_names[0] in options.files and _FILE_NAME.search(first[0]):
        return _Header(delimiter, 0, default_names)
    raise UserError(
        f"{file} seems to have no header: it begins with {json.dumps([cell[:40] for cell in first[:9]])}. Name its "
        f"{len(first)} columns in order with {options.table}.header. This model needs {json.dumps(default_names)}."
    )


def _missing_roles(options: ReadOptions, present: Iterable[str]) -> list[str]:
    return [role for role, names in options.required.items() if set(names).isdisjoint(present)]


def require_columns(file: Location, options: ReadOptions, present: list[str]) -> None:
    """Raise `UserError`, with suggestions, if a required role has none of its columns among those `present`."""
    names = {role: options.required[role][0] for role in _missing_roles(options, present)}
    missing = [
        f'no column "{name}". {suggest(name, present, "It has")} To use another, set {options.table}.columns.{role}.'
        for role, name in names.items()
    ]
    if missing:
        raise UserError(f"{file} cannot be used:\n{listing(missing)}")
