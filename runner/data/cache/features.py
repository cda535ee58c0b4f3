"""The feature cache: stores a frozen encoder's outputs under the hash of the inputs that they were computed from.

Each encoder has a folder named by the hash of its `identity`, so changing its weights or preprocessing starts a new
folder. An *entry* is the result for one input. Its key is the hash of the cells that the encoder reads (`Index.keys`),
so rows with the same contents share an entry, even across datasets.

Writing: `FeatureCache.add` buffers entries, and `flush` writes them as a *segment* of two files. `NAME.bin` holds the
serialized features back to back. `NAME.npy` is a table with each entry's key, byte range, status and sample shape. The
table is written last, so a segment without one is ignored. Any process may add segments at any time without locks, and
an interrupted build keeps what it has written.

Reading: `preparation.py` looks up every row's key in `FeatureCache.entries` once, and saves the byte ranges. During
training `IndexedData.features` reads a row's range and checks its CRC.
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
from runner.data.encoding import EncodeResult, Rejection, cells_for
from runner.errors import Skipped, UserError
from runner.media.files import READER_VERSION, decoding_version
from runner.plugin import Encoder, Features, Row, SampleShape
from runner.storage import Location, digest

SEGMENT_ROWS = 4096
_SEGMENT_BYTES = 128 << 20
_SEGMENT_SECONDS = 60

PLACE = np.dtype([("segment", "<u4"), ("crc", "<u4"), ("start", "<u8"), ("size", "<u8")])
"""Where an entry's bytes are: the segment's number, their CRC-32, and their offset and size in the .bin file."""


def _entry_dtype(fields: Sequence[str]) -> np.dtype[Any]:
    sample_shape = [(name, "<f4" if name == "seconds" else "<u4") for name in fields]
    return np.dtype([("key", "S16"), ("place", PLACE), ("status", "u1"), ("measures", sample_shape)])


_ENTRY_DTYPES = {1: _entry_dtype(SampleShape._fields[:6]), 2: _entry_dtype(SampleShape._fields)}
"""The dtype of a segment's table, by decoding version. Version 1 does not record truncation."""


class EntryStatus(IntEnum):
    """Whether the encoder accepted a row. An entry that is not VALID stores the reason instead of features."""

    VALID = 0
    SKIPPED = 1
    UNREADABLE = 2


def serialize_features(features: Features) -> bytes:
    """Serialize features as safetensors. The tensors are cloned, since safetensors rejects shared memory."""
    return safetensors.torch.save({name: tensor.cpu().contiguous().clone() for name, tensor in features.items()})


class FeatureCache:
    """One encoder's folder in the cache.

    For an encoder that runs during training, `holds_features` is false. The folder then holds only the encoder's
    variants, and the rows' shapes if bucketing needs them.
    """

    def __init__(
        self, cache: Location, encoder: Encoder, version: int = READER_VERSION, *, holds_features: bool = True
    ) -> None:
        self.encoder, self.holds_features = encoder, holds_features
        version = decoding_version(version)
        self._version, self._entry_dtype = version, _ENTRY_DTYPES[version]
        identity = [version, encoder.reads, encoder.identity, *([] if holds_features else ["measures"])]
        self.folder = cache / "features" / digest(identity)[:32]
        self._pending: list[tuple[Any, ...]] = []
        self._buffer, self._last_flush = bytearray(), time.monotonic()

    def segments(self) -> dict[str, int]:
        """Return the size in bytes of every complete segment, by name."""
        files = self.folder.entries()
        names = sorted(name.removesuffix(".npy") for name in files if name.endswith(".npy"))
        return {name: files[f"{name}.bin"]["size"] for name in names if f"{name}.bin" in files}

    def entries(self) -> tuple[dict[str, int], NDArray[Any]]:
        """Return the segments, and one table of all their entries sorted by key. Corrupt segments add no entries."""
        segments, tables = self.segments(), [np.empty(0, self._entry_dtype)]
        with ThreadPoolExecutor(1 if self.folder.is_local else 16) as pool:
            read = pool.map(lambda name: content_store.get_array(self.folder, f"{name}.npy"), segments)
            for number, (size, table) in enumerate(zip(segments.values(), read, strict=True)):
                if table is not None and table["place"]["size"].sum() == size:
                    table["place"]["segment"] = number
                    tables.append(table)
        entries = np.concatenate(tables)
        return segments, entries[np.argsort(entries["key"], kind="stable")]

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        """Run the encoder on one row, without reading or writing the cache."""
        with torch.no_grad():
            return self.encoder.encode(cells_for(self.encoder, row))

    def add(self, key: bytes, result: EncodeResult, *, keep_features: bool) -> int:
        """Buffer one row's result, and write a segment if the buffer is large or old enough.

        Returns the size of the features in bytes, even if `keep_features` is false and they are not stored.
        """
        if isinstance(result, UserError) and self._version > 1:
            raise result
        if isinstance(result, Rejection):
            status = EntryStatus.SKIPPED if isinstance(result, Skipped) else EntryStatus.UNREADABLE
            data, sample_shape, size = str(result).encode(errors="replace"), SampleShape(), 0
        else:
            status, (features, sample_shape) = EntryStatus.VALID, result
            size = len(data := serialize_features(features) if features and self.holds_features else b"")
            data = data if keep_features else b""
        stored = tuple(sample_shape)[: len(self._entry_dtype["measures"].names or ())]
        self._pending.append((key, (0, zlib.crc32(data), len(self._buffer), len(data)), status, stored))
        self._buffer += data
        overdue = time.monotonic() - self._last_flush > _SEGMENT_SECONDS
        if overdue or len(self._pending) >= SEGMENT_ROWS or len(self._buffer) >= _SEGMENT_BYTES:
            self.flush()
        return size

    def flush(self) -> None:
        """Write the buffered entries as a new segment."""
        if self._pending:
            table = content_store.npy_bytes(np.array(self._pending, self._entry_dtype))
            (self.folder / content_store.content_name(table, ".bin")).write(bytes(self._buffer))
            content_store.put(self.folder, table, ".npy")
        self._pending, self._buffer, self._last_flush = [], bytearray(), time.monotonic()

    def discard(self, segment: str) -> None:
        """Remove a segment's table, so that the next start encodes its rows again."""
        (self.folder / f"{segment}.npy").remove()

    def variant(self, name: str, sizes: list[tuple[int, int]]) -> Features:
        """Return one of the encoder's variants. It is computed and stored if it is missing or corrupt."""
        file = self.folder / f"variant-{digest(name)[:32]}"
        stored = file.read() if file.exists() else b""
        if not stored or stored[:4] != zlib.crc32(stored[4:]).to_bytes(4):
            with torch.no_grad():
                data = serialize_features(self.encoder.variants(sizes)[name]())
            file.write(stored := zlib.crc32(data).to_bytes(4) + data)
        return safetensors.torch.load(stored[4:])
