"""LMDB databases. A value is a file or a pickled record, and NAME-info.json beside it may give each key's fields."""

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

SIDE_FILES = ("-info.json", "-prompt.json")
_CAPTIONS = ("prompt", "florence_en", "gpt_caption", "minicpm_caption")
_PICKLED = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_MOST_REPEATS = 8
_REPEATABLE = [[kind] for kind in (pickletools.pyunicode, pickletools.pybytes, pickletools.pybytes_or_str)]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


def _unpickled(data: bytes) -> Any:
    """Text, bytes, numbers and their containers. What is no pickle stays as it is."""
    if not data.startswith(_PICKLED):
        return data
    _require_bounded(data)
    return _PlainUnpickler(io.BytesIO(data)).load()


def _require_bounded(data: bytes) -> None:
    """A few bytes could otherwise ask for a huge table of objects, or for one that holds another 2 ** 60 times."""
    repeatable: dict[Any, bool] = {}
    made, repeats = list[Any](), 0
    for operation, argument, _ in pickletools.genops(data):
        name = operation.name
        if name == "MEMOIZE" or name.endswith("PUT"):
            repeatable[number := len(repeatable) if name == "MEMOIZE" else int(argument or 0)] = made in _REPEATABLE
            if number > len(data):
                raise pickle.UnpicklingError("it numbers more objects than it has")
        elif name == "DUP" or (name.endswith("GET") and not repeatable.get(argument)):
            if (repeats := repeats + 1) > _MOST_REPEATS:
                raise pickle.UnpicklingError("it holds the same lists or tables many times over")
        elif name != "FRAME":
            made = operation.stack_after


@contextlib.contextmanager
def _reading(path: str) -> Iterator[Any]:
    try:
        with lmdb.open(path, subdir=os.path.isdir(path), readonly=True, lock=False) as database:
            if (database.info()["last_pgno"] + 1) * database.stat()["psize"] > os.path.getsize(data_file(path)):
                raise UserError(f"{path} is cut short.")
            with database.begin() as transaction:
                yield transaction
    except lmdb.Error as error:
        raise UserError(f"{path} cannot be read as LMDB: {error}") from None


def data_file(path: str) -> str:
    return os.path.join(path, "data.mdb") if os.path.isdir(path) else path


def read_lmdb(file: Location, wanted: ReadOptions) -> Iterator[Record]:
    info, prompts = (_by_key(Location(file.uri + ending)) for ending in SIDE_FILES)
    with _reading(file.uri) as transaction:
        for raw_key, raw_value in transaction.cursor():
            key = raw_key.decode(errors="replace")
            try:
                key = str(_unpickled(raw_key)) if raw_key.startswith(_PICKLED) else key
                if key.startswith("__") and key.endswith("__"):
                    continue
                value = _unpickled(raw_value)
            except Exception as error:  # A damaged pickle may raise anything.
                yield Record(f"{file.name}: {key}", {}, f"holds more than plain data ({error})")
                continue
            where, fields = f"{file.name}: {key}", {"key": key}
            for name, entry in _as_record(value).items():
                place = ["lmdb", file.uri, raw_key.hex(), name]
                fields[name] = EmbeddedFile(where, place, content_digest(entry)) if isinstance(entry, bytes) else entry
            for side in (info.get(key), prompts.get(key)):
                fields |= side if isinstance(side, dict) else dict.fromkeys(_CAPTIONS if side else (), side)
            yield object_record(where, fields)


def _as_record(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"data": value}


def _by_key(file: Location) -> dict[str, Any]:
    value = read_json_file(file) if file.exists() else {}
    if not isinstance(value, dict):
        raise UserError(f"{file} must hold an object with an entry for each key.")
    return value


def read_value(path: str, key: str, name: str) -> bytes:
    with _reading(path) as transaction:
        return _as_record(_unpickled(transaction.get(bytes.fromhex(key), b""))).get(name, b"")
