"""Reads plain text into the field `text`: a row for each line of one file, or for each file of a folder."""

import io
from collections.abc import Iterator, Sequence

from runner.data.sources.records import MAX_JSON_BYTES
from runner.errors import UserError
from runner.plugin import ReadOptions, Record
from runner.storage import Location


def read_lines(file: Location, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each line that is not blank."""
    try:
        with io.TextIOWrapper(file.open(), "utf-8-sig") as lines:
            for number, line in enumerate(iter(lambda: lines.readline(MAX_JSON_BYTES), ""), 1):
                if len(line) == MAX_JSON_BYTES:
                    raise UserError(f"{file}, line {number}, is longer than {MAX_JSON_BYTES >> 20} MiB.")
                if line.strip():
                    yield Record(f"{file.name} line {number}", {"text": line.removesuffix("\n")})
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def read_documents(names: Sequence[str], folder: Location, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each of these files. One that is too long is refused where its cell is made."""
    for name in names:
        try:
            with io.TextIOWrapper((folder / name).open(), "utf-8-sig") as file:
                text = file.read(MAX_JSON_BYTES + 1)
        except UnicodeDecodeError:
            yield Record(name, {}, "is not UTF-8 text. Save it as UTF-8")
        else:
            yield Record(name, {"text": text}) if text.strip() else Record(name, {}, "is empty", ignored=True)
