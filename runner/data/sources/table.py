"""Reads a table of samples as people and spreadsheets save it. Every cell stays text."""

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
from runner.data.sources.records import plain
from runner.errors import UserError, listing, suggest
from runner.plugin import ReadOptions, Record
from runner.storage import Location

_DELIMITERS = ",;\t|"
_USUALLY_UNQUOTED = "\t|"
_TITLE_ROWS = 20
_LONGEST_LINE = 1 << 22
csv.field_size_limit(_LONGEST_LINE)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_FILE_NAME = re.compile(r"[^.]\.[A-Za-z]\w{1,10}$")


class _Header(NamedTuple):
    delimiter: str
    line: int
    """0 for a table that has no header row."""
    names: list[str]
    fields: Callable[[Mapping[str, str]], Mapping[str, Any]] | None = None
    """Makes a record's fields of a published corpus's cells."""


class _Row(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]


def read_table(file: Location, wanted: ReadOptions) -> Iterator[Record]:
    top = list(itertools.islice(_lines(file), 10 * _TITLE_ROWS))
    delimiter, header_line, header, fields_of = _find_header(file, top, wanted)
    if twice := [name for name, count in Counter(header).items() if count > 1 and name in wanted.names]:
        raise UserError(f'{file} cannot be used: its header names "{twice[0]}" twice.')
    width = max((i + 1 for i, name in enumerate(header) if name), default=0)
    guessed, quoted = wanted.quoting == "auto" and wanted.version > 1, bool(wanted.quoting)
    if guessed and delimiter in _USUALLY_UNQUOTED and not (header_line and '"' in top[header_line - 1]):
        quoted = was_written_with_quoting(itertools.islice(_lines(file), header_line, None), delimiter, width)
    files = [number for number, name in enumerate(header) if name in wanted.files]
    too_many = f'has more cells than the header. Put text with "{delimiter}" in quotes'
    for line, cells, lines in _rows(file, _lines(file), delimiter, wanted, quoted=quoted, strict=True):
        if line <= header_line or all(plain(cell) == name for cell, name in zip(cells, header, strict=False)):
            continue
        if guessed and len(lines) > 1 and any(merges_rows(lines, delimiter, column) for column in files):
            raise UserError(
                f'{file}, line {line}: a " opens a cell that runs over the next {len(lines) - 1} lines, which look '
                f"like rows. If they are, set {wanted.table}.quoting = false; if not, set it to true."
            )
        fields, note = dict(zip(header, cells, strict=False)), ""
        if guessed and not quoted and '"' in lines[0] and any(c[:1] == c[-1:] == '"' for c in cells):
            note = f"have a cell in quotation marks, which were kept as text ({wanted.table}.quoting)"
        problem = too_many if any(map(str.strip, cells[width:])) else ""
        yield Record(f"{file.name} line {line}", fields_of(fields) if fields_of else fields, problem, note=note)


def _lines(file: Location) -> Iterator[str]:
    with io.TextIOWrapper(file.open(), "utf-8-sig", "surrogateescape") as text:
        for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
            if not line.isascii() and _NOT_UTF8.search(line):
                raise UserError(f'{file}, line {number}, is not UTF-8 text. Save it as "CSV UTF-8".')
            if len(line) == _LONGEST_LINE:
                raise UserError(f"{file}, line {number}, is longer than {_LONGEST_LINE:,} characters.")
            yield line


def _rows(
    file: Location, lines: Iterable[str], delimiter: str, wanted: ReadOptions, *, quoted: bool, strict: bool
) -> Iterator[_Row]:
    dialect = {"skipinitialspace": not wanted.verbatim, "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE}
    line = 1
    try:
        for cells, own in with_lines(lines, delimiter=delimiter, strict=strict, **dialect):
            if any(stripped := [cell.strip() for cell in cells]):
                yield _Row(line, cells if wanted.verbatim else stripped, own)
            line += len(own)
    except csv.Error as error:
        if strict:
            hint = 'A cell that begins with " must end with it, and a " inside is written twice.'
            other = f" If the table has no quoting, set {wanted.table}.quoting = false." if wanted.version > 1 else ""
            raise UserError(f"{file}, line {line}: {error}. {hint}{other}") from None


def _find_header(file: Location, top: list[str], wanted: ReadOptions) -> _Header:
    """The first row that names all required columns, under whichever delimiter makes it do so."""

    def first_rows(delimiter: str, quoted: bool) -> list[_Row]:
        return list(itertools.islice(_rows(file, top, delimiter, wanted, quoted=quoted, strict=False), _TITLE_ROWS))

    candidates = [
        _Header(delimiter, row.line, [plain(cell) for cell in row.cells])
        for delimiter in _DELIMITERS
        for row in first_rows(delimiter, bool(wanted.quoting))
    ]
    if not candidates:
        raise UserError(f"{file} is empty.")
    best = max(candidates, key=lambda found: (-len(_lacking(wanted, found.names)), -found.line, len(found.names)))
    # Text may hold commas too, so a rarer delimiter comes first.
    tables = {d: [row.cells for row in first_rows(d, d not in _USUALLY_UNQUOTED)] for d in "\t|;,"}
    if wanted.header:
        names = list(wanted.header)
        delimiter = max(tables, key=lambda d: sum(len(cells) == len(names) for cells in tables[d]))
        best = _Header(delimiter, 0, names)
    elif wanted.version > 1 and _lacking(wanted, best.names):
        if "audio" in wanted.kinds and corpora.is_common_voice(best.names):
            return best._replace(fields=partial(corpora.common_voice_fields, file.parent))
        best = _without_header(file, tables, wanted) or best
    if not best.fields:
        require_columns(file, wanted, best.names)
    return best


def _without_header(file: Location, tables: Mapping[str, list[list[str]]], wanted: ReadOptions) -> _Header | None:
    """None unless the first row is plainly a sample."""
    delimiter, rows = next(((d, rows) for d, rows in tables.items() if rows and len(rows[0]) > 1), ("", [[]]))
    if "audio" in wanted.kinds and delimiter == "|" and corpora.is_ljspeech(file.parent, rows):
        return _Header(delimiter, 0, corpora.LJSPEECH_HEADER, partial(corpora.ljspeech_fields, file.parent))
    first = [cell.strip() for cell in rows[0]]
    if not (delimiter == "|" or any(map(_FILE_NAME.search, first))) or not wanted.names.isdisjoint(map(plain, first)):
        return None
    usual = sorted((names[0] for names in wanted.required.values()), key=lambda name: name not in wanted.files)
    if len(first) == len(usual) == 2 and usual[0] in wanted.files and _FILE_NAME.search(first[0]):
        return _Header(delimiter, 0, usual)
    raise UserError(
        f"{file} seems to have no header: it begins with {json.dumps([cell[:40] for cell in first[:9]])}. Name its "
        f"{len(first)} columns in order with {wanted.table}.header. This model needs {json.dumps(usual)}."
    )


def _lacking(wanted: ReadOptions, present: Iterable[str]) -> list[str]:
    return [role for role, names in wanted.required.items() if set(names).isdisjoint(present)]


def require_columns(file: Location, wanted: ReadOptions, present: list[str]) -> None:
    names = {role: wanted.required[role][0] for role in _lacking(wanted, present)}
    missing = [
        f'no column "{name}". {suggest(name, present, "It has")} To use another, set {wanted.table}.columns.{role}.'
        for role, name in names.items()
    ]
    if missing:
        raise UserError(f"{file} cannot be used:\n{listing(missing)}")
