"""Caches the checksums of standalone media files, so that a file is hashed again only if its size or times change."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.data.cache import content_store
from runner.data.sources.paths import FileInfo
from runner.storage import Location

_ENTRY_DTYPE = np.dtype([("key", "S16"), ("digest", "V16")])
_SAVE_SECONDS = 30


class ChecksumCache:
    """Maps a file's URI, size and timestamps to its checksum. It is stored as content-addressed arrays in `folder`."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._saved_at = folder, time.monotonic()
        self._new: dict[bytes, bytes] = {}

    @cached_property
    def _known(self) -> tuple[NDArray[Any], NDArray[Any]]:
        parts = (content_store.get_array(self._folder, name) for name in self._folder.names() if name.endswith(".npy"))
        entries = np.concatenate([np.empty(0, _ENTRY_DTYPE), *(part for part in parts if part is not None)])
        order = np.argsort(entries["key"])
        return entries["key"][order], entries["digest"][order]

    def checksums(self, files: Sequence[FileInfo]) -> dict[FileInfo, str]:
        """Return each file's checksum, reading only the files that are not in the cache yet."""
        if not (keys := {file: hashlib.sha256(repr(file[:]).encode()).digest()[:16] for file in set(files)}):
            return {}
        known, digests = self._known
        indices = content_store.find_keys(known, np.array([*keys.values()], "S16")).tolist()
        result = {file: digests[index].tobytes().hex() for file, index in zip(keys, indices, strict=True) if index >= 0}
        result |= {file: self._new[key].hex() for file, key in keys.items() if key in self._new}
        unknown = [file for file in keys if file not in result]
        with ThreadPoolExecutor(16) as pool:
            # Threads help with remote or large files. Small local files are read faster without them.
            slow = any("://" in file.uri or file.size > 1 << 16 for file in unknown)
            computed = (pool.map if slow else map)(lambda file: Location(file.uri).checksum()[:32], unknown)
            for file, digest in zip(unknown, computed, strict=True):
                result[file], self._new[keys[file]] = digest, bytes.fromhex(digest)
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()
        return result

    def save(self) -> None:
        """Store the checksums that were computed since the last save."""
        if self._new:
            entries = np.array([*self._new.items()], _ENTRY_DTYPE)
            content_store.put(self._folder, content_store.npy_bytes(entries), ".npy")
        self._new, self._saved_at = {}, time.monotonic()
