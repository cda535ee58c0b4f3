"""Guesses whether the quotation marks in a table enclose its cells, or are part of their text."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence


def with_lines(lines: Iterable[str], **dialect: object) -> Iterator[tuple[list[str], list[str]]]:
    """Parse CSV, and yield each row's cells with the raw lines that they came from. Raises `csv.Error`."""
    read: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            read.append(line)
            yield line

    for cells in csv.reader(recorded(), **dialect):  # type: ignore[arg-type]
        yield cells, read.copy()
        read.clear()


def was_written_with_quoting(lines: Iterable[str], delimiter: str, width: int) -> bool:
    """Whether a tab- or pipe-separated table uses CSV quoting. Transcripts in these formats usually do not.

    A spreadsheet or a CSV library quotes consistently, and at least one cell shows it: by a doubled quotation mark, or
    by an enclosed delimiter or line break that the table's number of columns cannot otherwise explain.
    """
    cell = rf'(?: *"[^"]*(?:""[^"]*)*"|[^"{re.escape(delimiter)}]*)'
    well_formed, has_evidence = re.compile(rf"{cell}(?:{re.escape(delimiter)}{cell})*"), False
    try:
        for cells, raw_lines in with_lines(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
            if '"' not in (text := "".join(raw_lines).rstrip("\r\n")):
                continue
            encloses = len(raw_lines) > 1 or any(delimiter in cell for cell in cells)
            counts = [line.count(delimiter) for line in raw_lines if line.strip()]
            if not well_formed.fullmatch(text) or (encloses and all(0 < count < width for count in counts)):
                return False
            has_evidence |= encloses or any('"' in cell for cell in cells)
    except csv.Error:
        return False
    return has_evidence


def merges_rows(lines: Sequence[str], delimiter: str, column: int) -> bool:
    """Whether a row that spans several lines looks like separate rows that a stray quotation mark has merged.

    That is so if every line names a file with the same extension in this column.
    """
    cells = [line.split(delimiter)[column : column + 1] for line in lines if line.strip()]
    extensions = {
        ((match := cell and re.search(r"\.(\w{2,11})$", cell[0].strip())) and match[1]) or "" for cell in cells
    }
    return len(cells) > 1 and len(extensions) == 1 and "" not in extensions
