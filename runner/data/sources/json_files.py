"""Reads JSON Lines, a single JSON file of records, and folders with one JSON file per sample."""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from runner.data.sources.paths import PathOutsideRoot, relative_path
from runner.data.sources.records import MAX_JSON_BYTES, json_record, object_record, read_json_file, read_limited
from runner.errors import UserError
from runner.plugin import ReadOptions, Record
from runner.storage import Location


def read_json_lines(file: Location, options: ReadOptions) -> Iterator[Record]:
    is_first = True
    with io.TextIOWrapper(file.open(), "utf-8-sig", "surrogateescape") as lines:
        for number, line in enumerate(iter(lambda: lines.readline(MAX_JSON_BYTES), ""), 1):
            if len(line) == MAX_JSON_BYTES:
                raise UserError(f"{file}, line {number}, is longer than {MAX_JSON_BYTES >> 20} MiB.")
            if not line.strip():
                continue
            record = json_record(f"{file.name} line {number}", line.encode(errors="surrogateescape"))
            if is_first and record.problem and options.version > 1 and (line.lstrip()[0] == "[" or line.strip() == "{"):
                yield from _read_misnamed(file, options)
                return
            is_first = False
            yield record


def _read_misnamed(file: Location, options: ReadOptions) -> list[Record]:
    """Read a .jsonl file that actually holds one JSON document."""
    try:
        return list(read_json(file, options))
    except UserError:
        raise UserError(f"{file} must hold one JSON object on each line, or one JSON array of objects.") from None


def read_json(file: Location, options: ReadOptions) -> Iterator[Record]:
    """Read a file with one record, a list of records, or an object of records whose keys become the field `key`."""
    value = read_json_file(file)
    if isinstance(value, dict) and all(isinstance(entry, dict) for entry in value.values()):
        value = [{"key": key, **entry} for key, entry in value.items()]
    for number, entry in enumerate(value if isinstance(value, list) else [value], 1):
        yield object_record(f"{file.name} entry {number}", entry)


def read_each(names: Sequence[str], folder: Location, options: ReadOptions) -> Iterator[Record]:
    """Read each of the named JSON files in the folder as one record."""

    def read(name: str) -> Record:
        try:
            return json_record(name, (folder / relative_path(folder, name)).read(most=MAX_JSON_BYTES + 1))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
            return Record(name, {}, "does not exist")
        except PathOutsideRoot as reason:
            return Record(name, {}, str(reason))

    with ThreadPoolExecutor(1 if folder.is_local else 16) as pool:
        for start in range(0, len(names), 256):
            yield from pool.map(read, names[start : start + 256])


def read_listed(root: Location, file: Location, options: ReadOptions) -> Iterator[Record]:
    """Read the JSON files that a text file lists, one path per line."""
    try:
        lines = read_limited(file).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    return read_each([line.strip() for line in lines if line.strip()], root, options)
