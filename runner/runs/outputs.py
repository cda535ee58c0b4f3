"""Writes to a path given with `--out`, without destroying the user's files.

The store records the size and modification time of each output that runner writes. An output that still matches its
record, or an empty file, is overwritten. Any other file is first renamed to a backup.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from runner.errors import UserError
from runner.storage import Location, digest

FOLDER = "outputs"
_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")


@dataclass(frozen=True)
class Output(Location):
    """A `Location` that backs up an existing file before replacing or deleting it, unless runner wrote that file."""

    cache: Location

    @classmethod
    def at(cls, uri: str, cache: Location) -> Output:
        """Create an output at `uri`, whose records are kept in the store's `cache`."""
        return cls(Location.of(uri).uri, cache)

    def __truediv__(self, name: str) -> Output:
        return Output(super().__truediv__(name).uri, self.cache)

    @property
    def is_stream(self) -> bool:
        """Whether this is a pipe, a device or an open file descriptor, which is written to and never replaced."""
        if not self.is_local or _DESCRIPTOR.fullmatch(self.uri):
            return self.is_local
        return os.path.exists(self.uri) and stat.S_IFMT(os.stat(self.uri).st_mode) not in (stat.S_IFREG, stat.S_IFDIR)

    def write(self, data: bytes, *, durable: bool = False) -> None:
        with self.writing(durable=durable) as file:
            file.write(data)

    @contextlib.contextmanager
    def writing(self, *, durable: bool = False, before: Callable[[], None] | None = None) -> Iterator[BinaryIO]:
        if self.is_stream:
            with open(self.uri, "ab") as stream:
                yield stream
            return
        target = Location(os.path.realpath(self.uri) if self.is_local else self.uri)
        if target.is_local and os.path.isdir(target.uri):
            raise UserError(f"{self} is a folder, but the output is a file. Choose another --out.")
        with target.writing(durable=durable, before=lambda: self._back_up(target)) as file:
            yield file
        # If the store is read-only, nothing is recorded, so the next write makes a backup.
        with contextlib.suppress(OSError):
            self._record(target).write(_fingerprint(target).encode())

    def remove(self) -> None:
        """Delete the file, backing it up if runner did not write it. For a symlink, only the link is removed."""
        if self.exists():
            self._back_up(Location(self.uri))
        super().remove()

    def _record(self, file: Location) -> Location:
        """Return where the fingerprint of `file` is recorded."""
        return self.cache / FOLDER / digest(os.path.realpath(file.uri) if file.is_local else file.uri)[:32]

    def _back_up(self, file: Location) -> None:
        """Keep `file` under a free `.bak` name, unless it is empty or unchanged since runner wrote it."""
        if not file.exists() or not (os.path.getsize(file.uri) if file.is_local else file.fs.size(file.uri)):
            return
        with contextlib.suppress(OSError):
            if self._record(file).read().decode() == _fingerprint(file):
                return
        names = (Location(f"{file}.bak{number if number > 1 else ''}") for number in itertools.count(1))
        backup = next(name for name in names if not (name.exists() or os.path.islink(name.uri)))
        if file.is_local:
            os.rename(file.uri, backup.uri)
        else:
            file.copy_to(backup)
        print(f"Note: {file} was not written by runner, or has changed since. It is kept as {backup}", file=sys.stderr)


def _fingerprint(file: Location) -> str:
    """Return a string that changes whenever the file is modified."""
    if not file.is_local:
        return str(file.fs.ukey(file.uri))
    status = os.stat(file.uri)
    return f"{status.st_size} {status.st_mtime_ns}"
