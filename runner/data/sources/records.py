"""Helpers that the readers share for building `Record`s: field names, JSON parsing, digests and size limits."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from runner.errors import UserError
from runner.media.files import MAX_FILE_BYTES
from runner.plugin import Record
from runner.plugin.records import UnusableRecord
from runner.storage import Location

MAX_TEXT = 100_000
"""The maximum number of characters in a text cell."""
MAX_JSON_BYTES = 64 << 20
"""The maximum size of one JSON record."""
_MAX_NAME_LENGTH = 512
_MAX_FIELDS = 1 << 20

UNHASHED_PREFIX = "~"
"""The prefix of a digest that identifies a file by its name and size instead of its contents."""


class JsonNumber(str):
    """A JSON number, kept as the text that it was written as."""


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def unhashed_digest(name: str, size: int | None = None) -> str:
    """Return a placeholder digest for a file that was not read. It ends with the size, if that is known."""
    return f"{UNHASHED_PREFIX}{content_digest(name.encode(errors='replace'))}:{'' if size is None else size}"


def has_digest(data: bytes, expected: str) -> bool:
    """Whether the bytes match a digest. For a placeholder digest only the size is compared."""
    if expected.startswith(UNHASHED_PREFIX):
        return expected.partition(":")[2] in ("", str(len(data)))
    return content_digest(data) == expected


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Normalize a column name, so that "File Name", "file-name" and "file_name" are the same."""
    return "_".join(name.lower().replace("-", " ").split())


def flatten(value: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested objects into fields with dotted names. Each object is also kept whole, under "NAME."."""
    fields: dict[str, Any] = {}
    # Unpickled dicts may form cycles or repeat one dict many times, so the number of fields is limited.
    budget = iter(range(_MAX_FIELDS))

    def add(table: Mapping[str, Any], prefix: str) -> None:
        for key, entry in table.items():
            if len(prefix) + len(str(key)) > _MAX_NAME_LENGTH or next(budget, None) is None:
                raise UnusableRecord(f"is nested too deeply, or has a name of more than {_MAX_NAME_LENGTH} characters")
            if isinstance(entry, dict):
                fields[name := f"{prefix}{normalize_name(str(key))}."] = entry
                add(entry, name)
            elif entry is not None:
                fields[prefix + normalize_name(str(key))] = entry

    add(value, "")
    return fields


def cell_bytes(value: Any) -> bytes | None:
    """Return the bytes of the file that a cell holds, or None. A list of numbers is converted to a .npy file."""
    if isinstance(value, dict):
        value = value.get("bytes")
    elif isinstance(value, list):
        import numpy as np

        file = io.BytesIO()
        try:
            np.save(file, np.array(value, np.float32))
        except (ValueError, TypeError):
            return None
        return file.getvalue()
    return value if isinstance(value, bytes) else None


def parse_json(data: bytes) -> Any:
    """Parse JSON, keeping numbers as they were written. Raises `ValueError`."""
    try:
        return json.loads(
            data.decode("utf-8-sig"), parse_int=JsonNumber, parse_float=JsonNumber, parse_constant=JsonNumber
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_limited(file: Location) -> bytes:
    """Read a whole file, unless it is larger than `MAX_FILE_BYTES`."""
    with file.open() as stream:
        if stream.seek(0, 2) > MAX_FILE_BYTES:
            raise UserError(f"{file} is larger than {MAX_FILE_BYTES >> 30} GiB.")
        stream.seek(0)
        return stream.read()


def read_json_file(file: Location) -> Any:
    try:
        return parse_json(read_limited(file))
    except ValueError as error:
        hint = " If it has one record per line, name it .jsonl." if str(error).startswith("Extra data") else ""
        raise UserError(f"{file} is not JSON in UTF-8: {error}.{hint}") from None


def json_record(where: str, data: bytes) -> Record:
    """Parse one JSON object as a record. An error becomes the record's `problem`."""
    if len(data) > MAX_JSON_BYTES:
        return Record(where, {}, f"is larger than {MAX_JSON_BYTES >> 20} MiB")
    try:
        return object_record(where, parse_json(data))
    except ValueError as error:
        return Record(where, {}, f"is not JSON in UTF-8 ({error})")


def object_record(where: str, value: Any) -> Record:
    """Flatten a parsed object into a record. An error becomes the record's `problem`."""
    try:
        return Record(where, flatten(value)) if isinstance(value, dict) else Record(where, {}, "is not a JSON object")
    except UnusableRecord as problem:
        return Record(where, {}, str(problem))
