"""Files on a local disk or at any fsspec URI.

`Location` provides the guarantees that the run store relies on: atomic writes, exclusive creation and uncached
listings.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from runner.credentials import conceal
from runner.errors import UserError
from runner.remote import download, file_system, upload

DEMO_SCHEME = "demo://"
_DEMO_FOLDER = Path(__file__).parent / "demo"
_CONCURRENT_DELETES = 10
"""As many as botocore has connections. A checkpoint of many ranks has thousands of files."""


def digest(value: Any) -> str:
    """Return the SHA-256 of a JSON value, independent of the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Location:
    """A file or folder, given by an absolute local path or a remote URI.

    Names are literal, and are never expanded as glob patterns. Credentials in a URL are replaced by placeholders, so a
    location is safe to store and to print.
    """

    uri: str

    @classmethod
    def of(cls, uri: str | os.PathLike[str]) -> Location:
        """Create a location from a path or URI. Relative paths, `~`, `file://` and `demo://` are resolved."""
        text = os.fspath(uri).removeprefix("file://")
        if text.startswith(DEMO_SCHEME):
            return cls(str(_DEMO_FOLDER / text.removeprefix(DEMO_SCHEME)))
        if "://" not in text:
            return cls(os.path.abspath(os.path.expanduser(text)))
        if holds_credentials(text):
            raise UserError("A URI contains a password. Pass credentials in environment variables instead.")
        return cls(conceal(text).rstrip("/"))

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.uri.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return Location(self.uri.rpartition("/")[0] or "/")

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    @property
    def is_web(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    @property
    def fs(self) -> Any:
        """The fsspec file system. For a remote location, it retries transient errors."""
        if not self.is_local:
            return file_system(self.uri)
        import fsspec

        return fsspec.filesystem("file")

    def exists(self) -> bool:
        return os.path.exists(self.uri) if self.is_local else self.fs.exists(self.uri)

    def entries(self) -> dict[str, dict[str, Any]]:
        """Return fsspec's details for each entry of this folder, by name. A missing folder counts as empty."""
        try:
            listed = self.fs.ls(self.uri, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        own_path = self.fs._strip_protocol(self.uri)
        return {entry["name"].rpartition("/")[2]: entry for entry in listed if entry["name"].rstrip("/") != own_path}

    def names(self) -> list[str]:
        """Return the sorted names of this folder's entries. A missing folder counts as empty."""
        if not self.is_local:
            return sorted(self.entries())
        # Unlike a detailed listing, listdir does not fail if a temporary file disappears while it runs.
        try:
            return sorted(os.listdir(self.uri))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def open(self) -> Any:
        """Open the file for reading, as a seekable binary stream."""
        if self.is_web:
            # Download the whole file, since a web server may not report sizes or support range requests.
            with tempfile.NamedTemporaryFile(prefix="runner-") as copy:
                self.fs.get_file(self.uri, copy.name)
                return Path(copy.name).open("rb")
        return Path(self.uri).open("rb") if self.is_local else io.BufferedReader(self.fs.open(self.uri, "rb"), 1 << 16)

    def read(self, most: int | None = None) -> bytes:
        """Return the file's contents, or only its first `most` bytes."""
        if most is not None:
            with self.open() as file:
                return file.read(most)
        return Path(self.uri).read_bytes() if self.is_local else download(self.uri)

    def read_json(self) -> Any:
        """Return the parsed JSON file, or None if it does not exist."""
        try:
            return json.loads(self.read())
        except (FileNotFoundError, NotADirectoryError):
            return None

    def modified(self) -> float:
        """Return the modification time as a Unix timestamp, according to the store's clock."""
        return os.path.getmtime(self.uri) if self.is_local else self.fs.modified(self.uri).timestamp()

    def checksum(self) -> str:
        """Return the SHA-256 of the file's contents."""
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def write(self, data: bytes, *, durable: bool = False) -> None:
        """Write the file atomically: a reader sees either the old or the new contents, never a part.

        With `durable`, a local file is also synced to disk, so that it survives a power failure.
        """
        if not self.is_local:
            upload(self.uri, data)
            return
        with self.writing(durable=durable) as file:
            file.write(data)

    @contextlib.contextmanager
    def writing(self, *, durable: bool = False, before: Callable[[], None] | None = None) -> Iterator[BinaryIO]:
        """Yield a binary stream that atomically replaces the file on exit, for contents too large for memory.

        A remote file is staged in the local temporary folder. `before` is called after everything has been written,
        just before the old file is replaced.
        """

        def publish(staged: str) -> None:
            if before:
                before()
            (os.replace if self.is_local else self.fs.put_file)(staged, self.uri)

        if self.is_local:
            with self._staged(durable, publish) as file:
                yield file
        else:
            with tempfile.TemporaryDirectory(prefix="runner-") as folder:
                with open(path := f"{folder}/upload", "wb") as file:
                    yield file
                publish(path)

    def copy_to(self, target: Location) -> None:
        """Copy a file that is never modified in place.

        Within one file system the copy is a hard link, and within one bucket it is made on the server.
        """
        if not self.is_local and self.uri.split("/")[:3] == target.uri.split("/")[:3]:
            self.fs.cp_file(self.uri, target.uri)
            return
        if self.is_local and target.is_local:
            os.makedirs(target.parent.uri, exist_ok=True)
            # Linking fails across file systems and for another user's file. Fall back to copying the bytes.
            with contextlib.suppress(OSError):
                os.link(os.path.realpath(self.uri), target.uri)
                return
        with self.open() as source, target.writing(durable=True) as file:
            shutil.copyfileobj(source, file)

    def sizes(self) -> dict[str, int]:
        """Return the size in bytes of every file under this folder, by relative path. Symlinks are not followed."""
        if not self.is_local:
            return {path: entry["size"] for path, entry in objects_under(self).items()}
        found, prefix = {}, os.path.join(self.uri, "")
        for folder, _, names in os.walk(self.uri):
            for path in (os.path.join(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    found[path.removeprefix(prefix)] = os.lstat(path).st_size
        return found

    def write_json(self, value: Any, *, durable: bool = False) -> None:
        self.write(_encode(value), durable=durable)

    def create_json(self, value: Any) -> bool:
        """Write the file only if it does not exist, and return whether this call created it.

        Among concurrent callers, exactly one gets True.
        """
        try:
            if self.is_local:
                with self._staged(True, lambda staged: os.link(staged, self.uri)) as file:
                    file.write(_encode(value))
            else:
                self.fs.pipe_file(self.uri, _encode(value), mode="create")
        except OSError:
            # Some S3 servers report a lost race as a plain OSError. A retried request can also fail because its own
            # first try succeeded, so compare the contents.
            if not self.exists():
                raise
            return not self.is_local and self.read() == _encode(value)
        return True

    def remove(self) -> None:
        """Delete this file or folder, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            if not self.is_local:
                # Delete file by file, because rm() would treat brackets in a name as a glob pattern.
                with ThreadPoolExecutor(_CONCURRENT_DELETES) as pool:
                    list(pool.map(self._remove_object, self.fs.find(self.uri)))
                # Azure and GCS stores can have real folders, which remain after their files are deleted.
                if not set(self.uri) & set("*?[") and self.exists():
                    self.fs.rm(self.uri, recursive=True)
            elif os.path.isdir(self.uri) and not os.path.islink(self.uri):
                shutil.rmtree(self.uri)
            else:
                os.unlink(self.uri)

    def _remove_object(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(path)

    @contextlib.contextmanager
    def _staged(self, durable: bool, publish: Callable[[str], None]) -> Iterator[BinaryIO]:
        """Yield a temporary file in the target's folder, and pass its path to `publish` once it is written."""
        folder = Path(self.uri).parent
        folder.mkdir(parents=True, exist_ok=True)
        staged = folder / f".{secrets.token_hex(16)}.tmp"
        try:
            with staged.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            publish(str(staged))
        finally:
            with contextlib.suppress(OSError):
                staged.unlink()
        if durable:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def objects_under(folder: Location) -> dict[str, dict[str, Any]]:
    """Return fsspec's details for every file under a remote folder, by relative path."""
    prefix, listed = f"{folder.fs._strip_protocol(folder.uri)}/", folder.fs.find(folder.uri, detail=True)
    return {path.removeprefix(prefix): entry for path, entry in listed.items() if path.startswith(prefix)}


def holds_credentials(uri: str) -> bool:
    """Return whether the URI contains a password, as in `scheme://user:password@host`."""
    authority = uri.partition("://")[2].partition("/")[0]
    return ":" in authority.rpartition("@")[0]


def _encode(value: Any) -> bytes:
    return json.dumps(value, indent=1, allow_nan=False).encode() + b"\n"


def require_known_format(stored: dict[str, Any], newest: int, where: Location) -> None:
    """Raise `UserError` if a stored record has a format version above `newest`."""
    if stored["format"] > newest:
        raise UserError(f"{where} has format {stored['format']}, and this runner reads up to {newest}. Upgrade runner.")


def slug(name: str) -> str:
    """Return `name` as at most 30 lowercase letters, digits and hyphens, for use in ids."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:30].strip("-") or "run"
