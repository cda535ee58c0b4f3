"""What every reader yields: records of flat fields, before any column has a role."""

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
"""Characters in one cell."""
MAX_JSON_BYTES = 64 << 20
"""Of one record."""
_LONGEST_NAME = 512
_MOST_FIELDS = 1 << 20

UNHASHED = "~"
"""Starts the digest of a file that is identified by its name and size."""


class Number(str):
    """A JSON number as it was written."""


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def unhashed_digest(name: str, size: int | None = None) -> str:
    """Stands for a file that was not read. It ends with the size, if that is known."""
    return f"{UNHASHED}{content_digest(name.encode(errors='replace'))}:{'' if size is None else size}"


def has_digest(data: bytes, expected: str) -> bool:
    if expected.startswith(UNHASHED):
        return expected.partition(":")[2] in ("", str(len(data)))
    return content_digest(data) == expected


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def flatten(value: Mapping[str, Any]) -> dict[str, Any]:
    """Nested fields get dotted names. An object itself stays too, under its name and a final dot."""
    fields: dict[str, Any] = {}
    # A pickle's tables may hold each other, or one table many times over.
    budget = iter(range(_MOST_FIELDS))

    def add(table: Mapping[str, Any], prefix: str) -> None:
        for key, entry in table.items():
            if len(prefix) + len(str(key)) > _LONGEST_NAME or next(budget, None) is None:
                raise UnusableRecord(f"is nested too deeply, or has a name of more than {_LONGEST_NAME} characters")
            if isinstance(entry, dict):
                fields[name := f"{prefix}{plain(str(key))}."] = entry
                add(entry, name)
            elif entry is not None:
                fields[prefix + plain(str(key))] = entry

    add(value, "")
    return fields


def cell_bytes(value: Any) -> bytes | None:
    """The file that a cell holds, if it holds one. Numbers become a .npy file."""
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
    """Numbers stay as they were written. Raises ValueError."""
    try:
        return json.loads(data.decode("utf-8-sig"), parse_int=Number, parse_float=Number, parse_constant=Number)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_limited(file: Location) -> bytes:
    with file.open() as stream:
        if stream.seek(0, 2) > MAX_FILE_BYTES:
            raise UserError(f"{file} is larger than {MAX_FILE_BYTES >> 30} GiB.")
        stream.seek(0)
        return stream.read()


def read_json_file(file: Location) -> Any:
    try:
        return parse_json(read_limited(file))
    except ValueError as error:
        hint = " If it has one record a line, name it .jsonl." if str(error).startswith("Extra data") else ""
        raise UserError(f"{file} is not JSON in UTF-8: {error}.{hint}") from None


def json_record(where: str, data: bytes) -> Record:
    if len(data) > MAX_JSON_BYTES:
        return Record(where, {}, f"is larger than {MAX_JSON_BYTES >> 20} MiB")
    try:
        return object_record(where, parse_json(data))
    except ValueError as error:
        return Record(where, {}, f"is not JSON in UTF-8 ({error})")


def object_record(where: str, value: Any) -> Record:
    try:
        return Record(where, flatten(value)) if isinstance(value, dict) else Record(where, {}, "is no JSON object")
    except UnusableRecord as problem:
        return Record(where, {}, str(problem))
