"""Reads the bytes of a row's files, whether they are standalone or inside a shard, local or remote."""

from __future__ import annotations

import base64
import contextlib
import fcntl
import os
import threading
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.data.sources.records import cell_bytes, has_digest
from runner.errors import UserError
from runner.media.files import READER_VERSION
from runner.storage import Location, digest

_MAX_PREFETCHES = 8


@dataclass
class Files:
    """Reads files and byte ranges, and keeps a node-local LRU cache of remote shards."""

    folder: Path | None = None
    """Where remote shards are downloaded whole, to be shared by the node's processes. None disables that."""
    room: int = 0
    """The maximum total size of the downloaded shards, in bytes."""
    by_range: bool = False
    """Whether to use range requests instead of downloads, except from web servers, which may not support them."""
    fetching_reads: int = 0
    """How many reads have needed a downloaded shard. It tells whether prefetching is worthwhile."""
    _prefetching: set[str] = field(default_factory=set)
    _row_groups: dict[tuple[str, int, str], Any] = field(default_factory=dict)

    def read(self, kind: str, uri: str, *inner: Any) -> bytes:
        """Return a file's bytes. The arguments are the items of its `IndexedFile.place`, which is one of:

        - `"file", uri`: a standalone file
        - `"inline", base64`: bytes that are stored in the index itself
        - `"range", uri, start, size`: a member of a tar shard
        - `"lmdb", uri, key, field`: a value in an LMDB database
        - `"parquet" or "arrow", uri, group, row, column`: a cell, followed by an index if the cell is a list of files
        """
        if kind == "file":
            return Location(uri).read()
        if kind == "inline":
            return base64.b64decode(uri)
        if kind == "lmdb":
            from runner.data.sources.lmdb_files import read_value

            return read_value(uri, *inner)
        return self.read_range(uri, *inner) if kind == "range" else self._read_cell(kind, uri, *inner)

    def read_range(self, uri: str, start: int, size: int) -> bytes:
        if "://" in uri and not self._downloads_whole(uri):
            return Location(uri).fs.cat_file(uri, start=start, end=start + size) if size else b""
        with self._open(uri) as file:
            file.seek(start)
            return file.read(size)

    def fetch_ahead(self, uri: str) -> None:
        """Start downloading a shard in the background. Errors are ignored here, and raised when it is read."""

        def fetch() -> None:
            with contextlib.suppress(OSError):
                self._open_copy(uri).close()
            self._prefetching.discard(uri)

        should_fetch = (
            self._downloads_whole(uri) and uri not in self._prefetching and len(self._prefetching) < _MAX_PREFETCHES
        )
        if should_fetch and not self._copy_path(uri).exists():
            self._prefetching.add(uri)
            threading.Thread(target=fetch, daemon=True).start()

    def _read_cell(self, kind: str, uri: str, group: int, row: int, column: str, entry: int | None = None) -> bytes:
        import pyarrow as pa

        from runner.data.sources.columnar import read_column

        # A column can only be read for a whole row group, so the last four are kept in memory.
        if (cells := self._row_groups.pop((uri, group, column), None)) is None:
            with pa.memory_map(uri) if kind == "arrow" and "://" not in uri else self._open(uri) as file:
                try:
                    cells = read_column(kind, file, group, column)
                except (pa.ArrowException, EOFError, KeyError):
                    # The shard has changed since it was indexed. The caller's checksum test reports that.
                    return b""
        self._row_groups = {**dict([*self._row_groups.items()][-3:]), (uri, group, column): cells}
        value = cells[row].as_py()
        return cell_bytes(value if entry is None else value[entry]) or b""

    def _downloads_whole(self, uri: str) -> bool:
        return "://" in uri and self.folder is not None and (not self.by_range or Location(uri).is_web)

    def _open(self, uri: str) -> Any:
        if not self._downloads_whole(uri):
            return Location(uri).open()
        self.fetching_reads += 1
        return self._open_copy(uri)

    def _copy_path(self, uri: str) -> Path:
        assert self.folder
        return self.folder / f"{digest(uri)[:32]}.shard"

    def _open_copy(self, uri: str) -> Any:
        """Open the local copy of a shard. If there is none, one process downloads it while the others wait."""
        copy = self._copy_path(uri)
        with contextlib.suppress(FileNotFoundError):
            os.utime(copy)
            return copy.open("rb")
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with contextlib.suppress(FileNotFoundError):
                return copy.open("rb")
            partial = copy.with_suffix(".part")
            Location(uri).fs.get_file(uri, str(partial))
            file = partial.open("rb")
            self._evict(copy.parent, partial.stat().st_size)
            partial.rename(copy)
            return file

    def _evict(self, folder: Path, needed: int) -> None:
        """Delete the least recently used shards until `needed` more bytes fit. Open files stay readable."""
        copies = []
        for copy in folder.glob("*.shard"):
            with contextlib.suppress(FileNotFoundError):
                copies.append((copy.stat().st_mtime_ns, copy.stat().st_size, copy))
        for _, size, copy in sorted(copies, reverse=True):
            needed += size
            if needed > self.room:
                copy.unlink(missing_ok=True)


@dataclass(frozen=True)
class IndexedFile:
    """A row's file cell, which is read on first use. `place` says where its bytes are: see `Files.read`."""

    name: str
    place: list[Any]
    digest: str
    files: Files
    reader_version: int = READER_VERSION

    def read(self) -> bytes:
        """Return the bytes, checked against the indexed digest so that nothing is cached under the wrong key."""
        return self._data

    @cached_property
    def _data(self) -> bytes:
        with contextlib.suppress(FileNotFoundError, IndexError):
            if has_digest(data := self.files.read(*self.place), self.digest):
                return data
        raise UserError(
            f"{self.name} in {self.place[1]} has changed since the run indexed it. "
            "Restore it and resume, or resume with --allow-change."
        )
