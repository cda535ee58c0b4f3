"""Reads a table of samples as people and spreadsheets save it. Every cell stays text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from runner.data.sources.records import Record, Wanted, plain
from runner.errors import UserError, listing, suggest
from runner.storage import Location

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20
_LONGEST_LINE = 1 << 22
csv.field_size_limit(_LONGEST_LINE)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


def read_table(file: Location, wanted: Wanted) -> Iterator[Record]:
    with io.TextIOWrapper(file.open(), "utf-8-sig", "surrogateescape") as text:
        lines = _lines(file, text)
        top = list(itertools.islice(lines, 10 * _TITLE_ROWS))
        delimiter, header_line, header = _find_header(file, top, wanted)
        if twice := [name for name, count in Counter(header).items() if count > 1 and name in wanted.names]:
            raise UserError(f'{file} cannot be used: its header names "{twice[0]}" twice.')
        width = max(i for i, name in enumerate(header) if name) + 1
        for line, cells in _rows(file, itertools.chain(top, lines), delimiter, strict=True):
            if line <= header_line or all(plain(cell) == name for cell, name in zip(cells, header, strict=False)):
                continue
            crowded = any(cells[width:])
            problem = f'has more cells than the header. Put text with "{delimiter}" in quotes' if crowded else ""
            yield Record(f"{file.name} line {line}", dict(zip(header, cells, strict=False)), problem)


def _lines(file: Location, text: io.TextIOBase) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
        if not line.isascii() and _NOT_UTF8.search(line):
            raise UserError(f'{file}, line {number}, is not UTF-8 text. Save it as "CSV UTF-8".')
        if len(line) == _LONGEST_LINE:
            raise UserError(f"{file}, line {number}, is longer than {_LONGEST_LINE:,} characters.")
        yield line


def _rows(file: Location, lines: Iterable[str], delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            hint = 'A cell that begins with " must end with it, and a " inside is written twice.'
            raise UserError(f"{file}, line {line}: {error}. {hint}") from None


def _find_header(file: Location, top: list[str], wanted: Wanted) -> tuple[str, int, list[str]]:
    """The first row that names all required columns, under whichever delimiter makes it do so."""
    candidates = [
        (delimiter, line, [plain(cell) for cell in cells])
        for delimiter in _DELIMITERS
        for line, cells in itertools.islice(_rows(file, top, delimiter, strict=False), _TITLE_ROWS)
    ]
    if not candidates:
        raise UserError(f"{file} is empty.")
    best = max(candidates, key=lambda found: (-len(_lacking(wanted, found[2])), -found[1], len(found[2])))
    require_columns(file, wanted, best[2])
    return best


def _lacking(wanted: Wanted, present: Iterable[str]) -> list[str]:
    return [role for role, names in wanted.required.items() if set(names).isdisjoint(present)]


def require_columns(file: Location, wanted: Wanted, present: list[str]) -> None:
    names = {role: wanted.required[role][0] for role in _lacking(wanted, present)}
    missing = [
        f'no column "{name}". {suggest(name, present, "It has")} To use another, set {wanted.table}.columns.{role}.'
        for role, name in names.items()
    ]
    if missing:
        raise UserError(f"{file} cannot be used:\n{listing(missing)}")
