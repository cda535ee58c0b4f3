"""Reads LMDB databases. A value is a file or a pickled record. NAME-info.json may give more fields for each key."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import pickletools
from collections.abc import Iterator
from typing import Any

import lmdb

from runner.data.sources.records import content_digest, object_record, read_json_file
from runner.errors import UserError
from runner.plugin import EmbeddedFile, ReadOptions, Record
from runner.storage import Location

SIDECAR_SUFFIXES = ("-info.json", "-prompt.json")
_CAPTION_FIELDS = ("prompt", "florence_en", "gpt_caption", "minicpm_caption")
_PICKLE_HEADERS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_MAX_REPEATS = 8
_REPEATABLE = [[kind] for kind in (pickletools.pyunicode, pickletools.pybytes, pickletools.pybytes_or_str)]


class _PlainUnpickler(pickle.Unpickler):
    """Refuses every class and function, so that unpickling runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


def _safe_unpickle(data: bytes) -> Any:
    """Unpickle text, bytes, numbers and containers of those. Data that is not a pickle is returned unchanged."""
    if not data.startswith(_PICKLE_HEADERS):
        return data
    _require_bounded(data)
    return _PlainUnpickler(io.BytesIO(data)).load()


def _require_bounded(data: bytes) -> None:
    """Reject pickle bombs: a few bytes that allocate a huge memo table, or nest one object 2 ** 60 times."""
    repeatable: dict[Any, bool] = {}
    last_pushed, repeats = list[Any](), 0
    for operation, argument, _ in pickletools.genops(data):
        name = operation.name
        if name == "MEMOIZE" or name.endswith("PUT"):
            repeatable[number := len(repeatable) if name == "MEMOIZE" else int(argument or 0)] = (
                last_pushed in _REPEATABLE
            )
            if number > len(data):
                raise pickle.UnpicklingError("it refers to more objects than it contains")
        elif name == "DUP" or (name.endswith("GET") and not repeatable.get(argument)):
            if (repeats := repeats + 1) > _MAX_REPEATS:
                raise pickle.UnpicklingError("it holds the same lists or dicts many times over")
        elif name != "FRAME":
            last_pushed = operation.stack_after


@contextlib.contextmanager
def _read_transaction(path: str) -> Iterator[Any]:
    try:
        with lmdb.open(path, subdir=os.path.isdir(path), readonly=True, lock=False) as database:
            if (database.info()["last_pgno"] + 1) * database.stat()["psize"] > os.path.getsize(data_file(path)):
                raise UserError(f"{path} is truncated.")
            with database.begin() as transaction:
                yield transaction
    except lmdb.Error as error:
        raise UserError(f"{path} cannot be read as LMDB: {error}") from None


def data_file(path: str) -> str:
    """Return the path of the database's data file. A database is either a folder or a single file."""
    return os.path.join(path, "data.mdb") if os.path.isdir(path) else path


def read_lmdb(file: Location, options: ReadOptions) -> Iterator[Record]:
    info, prompts = (_read_sidecar(Location(file.uri + suffix)) for suffix in SIDECAR_SUFFIXES)
    with _read_transaction(file.uri) as transaction:
        for raw_key, raw_value in transaction.cursor():
            key = raw_key.decode(errors="replace")
            try:
                key = str(_safe_unpickle(raw_key)) if raw_key.startswith(_PICKLE_HEADERS) else key
                if key.startswith("__") and key.endswith("__"):
                    continue
                value = _safe_unpickle(raw_value)
            except Exception as error:  # A corrupt pickle may raise anything.
                yield Record(f"{file.name}: {key}", {}, f"holds more than plain data ({error})")
                continue
            where, fields = f"{file.name}: {key}", {"key": key}
            for name, entry in _as_record(value).items():
                place = ["lmdb", file.uri, raw_key.hex(), name]
                fields[name] = EmbeddedFile(where, place, content_digest(entry)) if isinstance(entry, bytes) else entry
            for sidecar in (info.get(key), prompts.get(key)):
                fields |= (
                    sidecar if isinstance(sidecar, dict) else dict.fromkeys(_CAPTION_FIELDS if sidecar else (), sidecar)
                )
            yield object_record(where, fields)


def _as_record(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"data": value}


def _read_sidecar(file: Location) -> dict[str, Any]:
    value = read_json_file(file) if file.exists() else {}
    if not isinstance(value, dict):
        raise UserError(f"{file} must hold an object with an entry for each key.")
    return value


def read_value(path: str, key: str, name: str) -> bytes:
    """Return the bytes of one field of the record with this hex-encoded key."""
    with _read_transaction(path) as transaction:
        return _as_record(_safe_unpickle(transaction.get(bytes.fromhex(key), b""))).get(name, b"")
