"""Reads a row's files, wherever they lie: on their own, or inside a shard."""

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

_MOST_COMING = 8


@dataclass
class Files:
    """With a `folder`, remote shards are fetched whole and kept there for all of a node's processes."""

    folder: Path | None = None
    room: int = 0
    by_range: bool = False
    """Whether that is only done for a web server, which may not serve parts of a file."""
    fetching_reads: int = 0
    """How many reads needed such a copy."""
    _coming: set[str] = field(default_factory=set)
    _row_groups: dict[tuple[str, int, str], Any] = field(default_factory=dict)

    def read(self, kind: str, uri: str, *inner: Any) -> bytes:
        if kind == "file":
            return Location(uri).read()
        if kind == "inline":
            return base64.b64decode(uri)
        if kind == "lmdb":
            from runner.data.sources.lmdb_files import read_value

            return read_value(uri, *inner)
        return self.read_range(uri, *inner) if kind == "range" else self._read_cell(kind, uri, *inner)

    def read_range(self, uri: str, start: int, size: int) -> bytes:
        if "://" in uri and not self._copies(uri):
            return Location(uri).fs.cat_file(uri, start=start, end=start + size) if size else b""
        with self._open(uri) as file:
            file.seek(start)
            return file.read(size)

    def fetch_ahead(self, uri: str) -> None:
        """In the background. A failure is left for the read to meet."""

        def fetch() -> None:
            with contextlib.suppress(OSError):
                self._open_copy(uri).close()
            self._coming.discard(uri)

        wanted = self._copies(uri) and uri not in self._coming and len(self._coming) < _MOST_COMING
        if wanted and not self._copy_of(uri).exists():
            self._coming.add(uri)
            threading.Thread(target=fetch, daemon=True).start()

    def _read_cell(self, kind: str, uri: str, group: int, row: int, column: str, entry: int | None = None) -> bytes:
        import pyarrow as pa

        from runner.data.sources.columnar import read_column

        # A column is read for a whole row group at once, so the last few are kept.
        if (cells := self._row_groups.pop((uri, group, column), None)) is None:
            with pa.memory_map(uri) if kind == "arrow" and "://" not in uri else self._open(uri) as file:
                try:
                    cells = read_column(kind, file, group, column)
                except (pa.ArrowException, EOFError, KeyError):
                    # The shard has changed, which the caller's checksum then shows.
                    return b""
        self._row_groups = {**dict([*self._row_groups.items()][-3:]), (uri, group, column): cells}
        value = cells[row].as_py()
        return cell_bytes(value if entry is None else value[entry]) or b""

    def _copies(self, uri: str) -> bool:
        return "://" in uri and self.folder is not None and (not self.by_range or Location(uri).is_web)

    def _open(self, uri: str) -> Any:
        if not self._copies(uri):
            return Location(uri).open()
        self.fetching_reads += 1
        return self._open_copy(uri)

    def _copy_of(self, uri: str) -> Path:
        assert self.folder
        return self.folder / f"{digest(uri)[:32]}.shard"

    def _open_copy(self, uri: str) -> Any:
        copy = self._copy_of(uri)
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
            self._make_room(copy.parent, partial.stat().st_size)
            partial.rename(copy)
            return file

    def _make_room(self, folder: Path, needed: int) -> None:
        """Those that were read longest ago go. A process that has one open can still read it."""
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
    name: str
    place: list[Any]
    digest: str
    files: Files
    reader_version: int = READER_VERSION

    def read(self) -> bytes:
        """Never other bytes than were indexed, so that nothing is cached under the wrong key."""
        return self._data

    @cached_property
    def _data(self) -> bytes:
        with contextlib.suppress(FileNotFoundError, IndexError):
            if has_digest(data := self.files.read(*self.place), self.digest):
                return data
        raise UserError(
            f"{self.name} in {self.place[1]} changed while the run was under way. "
            "Restore it and resume, or resume with --allow-change."
        )
