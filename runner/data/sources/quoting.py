"""Whether the quotation marks in a table enclose its cells, or belong to their text."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence


def with_lines(lines: Iterable[str], **dialect: object) -> Iterator[tuple[list[str], list[str]]]:
    """Each row's cells, and the lines that it was read from. Raises csv.Error."""
    read: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            read.append(line)
            yield line

    for cells in csv.reader(recorded(), **dialect):  # type: ignore[arg-type]
        yield cells, read.copy()
        read.clear()


def was_written_with_quoting(lines: Iterable[str], delimiter: str, width: int) -> bool:
    """For tabs and pipes, whose transcripts normally have no quoting.

    A spreadsheet or a CSV library quotes consistently, and some cell of its table shows that it did: by a doubled
    quotation mark, or by a delimiter or a line break that the table's width cannot otherwise explain.
    """
    cell = rf'(?: *"[^"]*(?:""[^"]*)*"|[^"{re.escape(delimiter)}]*)'
    well_formed, shown = re.compile(rf"{cell}(?:{re.escape(delimiter)}{cell})*"), False
    try:
        for cells, own in with_lines(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
            if '"' not in (text := "".join(own).rstrip("\r\n")):
                continue
            encloses = len(own) > 1 or any(delimiter in cell for cell in cells)
            counts = [line.count(delimiter) for line in own if line.strip()]
            if not well_formed.fullmatch(text) or (encloses and all(0 < count < width for count in counts)):
                return False
            shown |= encloses or any('"' in cell for cell in cells)
    except csv.Error:
        return False
    return shown


def merges_rows(lines: Sequence[str], delimiter: str, column: int) -> bool:
    """Whether each of one row's lines names a file of the same type in this column, as a row of its own would."""
    cells = [line.split(delimiter)[column : column + 1] for line in lines if line.strip()]
    extensions = {((match := own and re.search(r"\.(\w{2,11})$", own[0].strip())) and match[1]) or "" for own in cells}
    return len(cells) > 1 and len(extensions) == 1 and "" not in extensions
