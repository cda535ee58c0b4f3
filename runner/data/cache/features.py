"""One encoder's entries in the cache, by the contents that they were made from.

A segment is `NAME.bin`, the entries end to end, and `NAME.npy`, their table, which is written last. Any process adds
segments at any time, so an interrupted build keeps what it had written.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from runner.data.cache import content_store
from runner.data.encoding import Outcome, Rejection, cells_for
from runner.errors import Skipped, UserError
from runner.media.files import READER_VERSION
from runner.plugin import Encoder, Features, Row, SampleShape
from runner.storage import Location, digest

SEGMENT_ROWS = 4096
_SEGMENT_BYTES = 128 << 20
_SEGMENT_SECONDS = 60

PLACE = np.dtype([("segment", "<u4"), ("crc", "<u4"), ("start", "<u8"), ("size", "<u8")])


def _entry(fields: Sequence[str]) -> np.dtype[Any]:
    sample_shape = [(name, "<f4" if name == "seconds" else "<u4") for name in fields]
    return np.dtype([("key", "S16"), ("place", PLACE), ("status", "u1"), ("measures", sample_shape)])


_ENTRIES = {1: _entry(SampleShape._fields[:6]), 2: _entry(SampleShape._fields)}
"""By reader version. The first does not record truncation."""


class Status(IntEnum):
    """An entry that is not GOOD holds the reason in place of features."""

    GOOD = 0
    SKIPPED = 1
    UNREADABLE = 2


def pack(features: Features) -> bytes:
    return safetensors.torch.save({name: tensor.cpu().contiguous().clone() for name, tensor in features.items()})


class FeatureCache:
    def __init__(
        self, cache: Location, encoder: Encoder, version: int = READER_VERSION, *, holds_features: bool = True
    ) -> None:
        """For an encoder that runs during training it holds only the variants, and any rows' measures."""
        self.encoder, self.holds_features = encoder, holds_features
        self._version, self._entry = version, _ENTRIES[version]
        identity = [version, encoder.reads, encoder.identity, *([] if holds_features else ["measures"])]
        self.folder = cache / "features" / digest(identity)[:32]
        self._pending: list[tuple[Any, ...]] = []
        self._data, self._since = bytearray(), time.monotonic()

    def segments(self) -> dict[str, int]:
        """Sizes by name."""
        files = self.folder.entries()
        names = sorted(name.removesuffix(".npy") for name in files if name.endswith(".npy"))
        return {name: files[f"{name}.bin"]["size"] for name in names if f"{name}.bin" in files}

    def entries(self) -> tuple[dict[str, int], NDArray[Any]]:
        """The segments, and all their entries in the order of the keys."""
        segments, tables = self.segments(), [np.empty(0, self._entry)]
        with ThreadPoolExecutor(1 if self.folder.is_local else 16) as pool:
            read = pool.map(lambda name: content_store.get_array(self.folder, f"{name}.npy"), segments)
            for number, (size, table) in enumerate(zip(segments.values(), read, strict=True)):
                if table is not None and table["place"]["size"].sum() == size:
                    table["place"]["segment"] = number
                    tables.append(table)
        entries = np.concatenate(tables)
        return segments, entries[np.argsort(entries["key"], kind="stable")]

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        with torch.no_grad():
            return self.encoder.encode(cells_for(self.encoder, row))

    def add(self, key: bytes, outcome: Outcome, *, keep_features: bool) -> int:
        """Gives the bytes that the features take, whether or not they are kept."""
        if isinstance(outcome, UserError) and self._version > 1:
            raise outcome
        if isinstance(outcome, Rejection):
            status = Status.SKIPPED if isinstance(outcome, Skipped) else Status.UNREADABLE
            data, sample_shape, size = str(outcome).encode(errors="replace"), SampleShape(), 0
        else:
            status, (features, sample_shape) = Status.GOOD, outcome
            size = len(data := pack(features) if features and self.holds_features else b"")
            data = data if keep_features else b""
        stored = tuple(sample_shape)[: len(self._entry["measures"].names or ())]
        self._pending.append((key, (0, zlib.crc32(data), len(self._data), len(data)), status, stored))
        self._data += data
        overdue = time.monotonic() - self._since > _SEGMENT_SECONDS
        if overdue or len(self._pending) >= SEGMENT_ROWS or len(self._data) >= _SEGMENT_BYTES:
            self.flush()
        return size

    def flush(self) -> None:
        if self._pending:
            table = content_store.npy(np.array(self._pending, self._entry))
            (self.folder / content_store.name_of(table, ".bin")).write(bytes(self._data))
            content_store.put(self.folder, table, ".npy")
        self._pending, self._data, self._since = [], bytearray(), time.monotonic()

    def discard(self, segment: str) -> None:
        (self.folder / f"{segment}.npy").remove()

    def variant(self, name: str, sizes: list[tuple[int, int]]) -> Features:
        file = self.folder / f"variant-{digest(name)[:32]}"
        stored = file.read() if file.exists() else b""
        if not stored or stored[:4] != zlib.crc32(stored[4:]).to_bytes(4):
            with torch.no_grad():
                data = pack(self.encoder.variants(sizes)[name]())
            file.write(stored := zlib.crc32(data).to_bytes(4) + data)
        return safetensors.torch.load(stored[4:])
