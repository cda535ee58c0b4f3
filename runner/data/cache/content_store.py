"""Content-addressed files. Each is named by the hash of its contents, so it never changes and can be verified."""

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


def npy_bytes(array: NDArray[Any]) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def content_name(data: bytes, suffix: str) -> str:
    return hashlib.sha256(data).hexdigest()[:_NAME_LENGTH] + suffix


def put(folder: Location, data: bytes, suffix: str) -> str:
    """Store the bytes in the folder, and return the file's name."""
    name = content_name(data, suffix)
    (folder / name).write(data)
    return name


def put_file(folder: Location, file: Path) -> str:
    """Store a local file in the folder, and return its name there. The original may be moved."""
    name = Location.of(file).checksum()[:_NAME_LENGTH] + file.suffix
    if folder.is_local:
        Path(folder.uri).mkdir(parents=True, exist_ok=True)
        Path(shutil.move(file, Path(folder.uri, f".{uuid.uuid4().hex}.tmp"))).replace(Path(folder.uri, name))
    elif not (folder / name).exists():
        folder.fs.put_file(str(file), (folder / name).uri)
    return name


def get(folder: Location, name: str) -> bytes | None:
    """Return a stored file's bytes, or None if it is missing or corrupt. A corrupt file is removed."""
    try:
        data = (folder / name).read()
    except FileNotFoundError:
        return None
    if content_name(data, "") == name[:_NAME_LENGTH]:
        return data
    (folder / name).remove()
    return None


def get_array(folder: Location, name: str) -> NDArray[Any] | None:
    data = get(folder, name)
    return None if data is None else np.load(io.BytesIO(data))


def local_path(folder: Location, name: str, scratch: Path) -> Path:
    """Return where `fetch` leaves the file: in the folder itself if that is local, and otherwise in `scratch`."""
    return Path(folder.uri if folder.is_local else scratch, name)


def fetch(folder: Location, name: str, scratch: Path) -> Path | None:
    """Download the file if it is remote, verify it, and return a local path that can be memory-mapped.

    Returns None if the file is missing or corrupt. A corrupt file is removed.
    """
    path = local_path(folder, name, scratch)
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


def read_memo(file: Location) -> Any:
    """Return the JSON in a memo file, or None if the file is missing or corrupt."""
    try:
        return file.read_json()
    except ValueError:
        return None


def find_keys(known: NDArray[Any], keys: NDArray[Any]) -> NDArray[np.int64]:
    """Return the index of each key in the sorted array `known`, or -1 for a key that is not in it."""
    if not len(known):
        return np.full(len(keys), -1)
    indices = np.searchsorted(known, keys).clip(max=len(known) - 1)
    return np.where(known[indices] == keys, indices, -1)
