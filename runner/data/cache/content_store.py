"""Files that are named by the hash of their contents. So they never change, and damage shows."""

from __future__ import annotations

import hashlib
import io
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.storage import Location

_NAME_LENGTH = 32


def npy(array: NDArray[Any]) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def name_of(data: bytes, suffix: str) -> str:
    return hashlib.sha256(data).hexdigest()[:_NAME_LENGTH] + suffix


def put(folder: Location, data: bytes, suffix: str) -> str:
    name = name_of(data, suffix)
    (folder / name).write(data)
    return name


def put_file(folder: Location, file: Path) -> str:
    """This uses the file up."""
    name = Location.of(file).checksum()[:_NAME_LENGTH] + file.suffix
    if folder.is_local:
        Path(folder.uri).mkdir(parents=True, exist_ok=True)
        Path(shutil.move(file, Path(folder.uri, f".{uuid.uuid4().hex}.tmp"))).replace(Path(folder.uri, name))
    elif not (folder / name).exists():
        folder.fs.put_file(str(file), (folder / name).uri)
    return name


def get(folder: Location, name: str) -> bytes | None:
    """None if it is missing or damaged. A damaged one is removed."""
    try:
        data = (folder / name).read()
    except FileNotFoundError:
        return None
    if name_of(data, "") == name[:_NAME_LENGTH]:
        return data
    (folder / name).remove()
    return None


def get_array(folder: Location, name: str) -> NDArray[Any] | None:
    data = get(folder, name)
    return None if data is None else np.load(io.BytesIO(data))


def on_disk(folder: Location, name: str, scratch: Path) -> Path:
    """Where `fetch` leaves it."""
    return Path(folder.uri if folder.is_local else scratch, name)


def fetch(folder: Location, name: str, scratch: Path) -> Path | None:
    """As `get`, for a file that is to be mapped."""
    path = on_disk(folder, name, scratch)
    try:
        if not folder.is_local and not path.exists():
            folder.fs.get_file((folder / name).uri, str(path))
        if Location.of(path).checksum().startswith(name[:_NAME_LENGTH]):
            return path
    except FileNotFoundError:
        return None
    path.unlink()
    (folder / name).remove()
    return None


def remembered(file: Location) -> Any:
    """What `write_json` left there, or None."""
    try:
        return file.read_json()
    except ValueError:
        return None


def look_up(known: NDArray[Any], keys: NDArray[Any]) -> NDArray[np.int64]:
    """Where each key is among the sorted known ones, or -1."""
    if not len(known):
        return np.full(len(keys), -1)
    places = np.searchsorted(known, keys).clip(max=len(known) - 1)
    return np.where(known[places] == keys, places, -1)
