"""Reads a table of samples as people and spreadsheets save it. Every cell stays text."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping

from runner.errors import UserError, listing, suggest
from runner.manifest.kinds import Column
from runner.storage import Location

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")


def read_table(file: Location, columns: Mapping[str, Column]) -> list[tuple[int, dict[str, str]]]:
    """(line number, cells by role) for each row that is not empty."""
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f'{file}, line {line}, is not UTF-8 text. Save it as "CSV UTF-8".') from None

    delimiter, header_line, header = _find_header(file, text, columns)
    places = {role: header.index(name) for role, c in columns.items() if (name := _plain(c.default_name)) in header}
    mistakes = [f'the header names "{header[i]}" twice' for i in places.values() if header.count(header[i]) > 1]
    width = max(i for i, name in enumerate(header) if name) + 1
    rows = []
    for line, cells in _rows(file, text, delimiter, strict=True):
        if line <= header_line or [_plain(cell) for cell in cells] == header:
            continue
        if any(cells[width:]):
            mistakes.append(f'line {line} has more cells than the header. Put text with "{delimiter}" in quotes')
            continue
        row = {role: cells[place] if place < len(cells) else "" for role, place in places.items()}
        empty = [columns[role].default_name for role in row if columns[role].required and not row[role]]
        mistakes += [f'line {line} has no "{name}"' for name in empty]
        if any(_CONTROL.search(cell) for cell in row.values()):
            mistakes.append(f"line {line} holds control characters")
        rows.append((line, row))
    if mistakes:
        raise UserError(f"{file} cannot be used:\n{listing(mistakes)}")
    if not rows:
        raise UserError(f"{file} has no rows below its header.")
    return rows


def _plain(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _rows(file: Location, text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=strict)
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


def _find_header(file: Location, text: str, columns: Mapping[str, Column]) -> tuple[str, int, list[str]]:
    """The first row that names all required columns, under whichever delimiter makes it do so."""
    needed = {role: _plain(column.default_name) for role, column in columns.items() if column.required}
    candidates = [
        (delimiter, line, [_plain(cell) for cell in cells])
        for delimiter in _DELIMITERS
        for line, cells in itertools.islice(_rows(file, text[: 1 << 16], delimiter, strict=False), _TITLE_ROWS)
    ]
    if not candidates:
        raise UserError(f"{file} is empty.")
    best = max(candidates, key=lambda found: (len(set(needed.values()) & set(found[2])), -found[1], len(found[2])))
    missing = [
        f'no column "{name}". {suggest(name, best[2], "It has")} To use another, set data.columns.{role}.'
        for role, name in needed.items()
        if name not in best[2]
    ]
    if missing:
        raise UserError(f"{file} cannot be used:\n{listing(missing)}")
    return best
