"""The digests of loose files. A file is read only if its size or times are new to the cache."""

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
from runner.data.sources.paths import Found
from runner.storage import Location

_ENTRY = np.dtype([("key", "S16"), ("digest", "V16")])
_SAVE_SECONDS = 30


class Digests:
    def __init__(self, folder: Location) -> None:
        self._folder, self._saved_at = folder, time.monotonic()
        self._new: dict[bytes, bytes] = {}

    @cached_property
    def _known(self) -> tuple[NDArray[Any], NDArray[Any]]:
        parts = (content_store.get_array(self._folder, name) for name in self._folder.names() if name.endswith(".npy"))
        entries = np.concatenate([np.empty(0, _ENTRY), *(part for part in parts if part is not None)])
        order = np.argsort(entries["key"])
        return entries["key"][order], entries["digest"][order]

    def of(self, files: Sequence[Found]) -> dict[Found, str]:
        if not (keys := {file: hashlib.sha256(repr(file[:]).encode()).digest()[:16] for file in set(files)}):
            return {}
        known, digests = self._known
        places = content_store.look_up(known, np.array([*keys.values()], "S16")).tolist()
        found = {file: digests[place].tobytes().hex() for file, place in zip(keys, places, strict=True) if place >= 0}
        found |= {file: self._new[key].hex() for file, key in keys.items() if key in self._new}
        unknown = [file for file in keys if file not in found]
        with ThreadPoolExecutor(16) as pool:
            # Threads only slow the reading of small local files down.
            slow = any("://" in file.uri or file.size > 1 << 16 for file in unknown)
            sums = (pool.map if slow else map)(lambda file: Location(file.uri).checksum()[:32], unknown)
            for file, digest in zip(unknown, sums, strict=True):
                found[file], self._new[keys[file]] = digest, bytes.fromhex(digest)
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()
        return found

    def save(self) -> None:
        if self._new:
            content_store.put(self._folder, content_store.npy(np.array([*self._new.items()], _ENTRY)), ".npy")
        self._new, self._saved_at = {}, time.monotonic()
