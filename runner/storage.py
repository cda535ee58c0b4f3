"""Files at fsspec URIs, with what the run store relies on: whole writes, exclusive creation, fresh listings."""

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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from runner.credentials import conceal
from runner.errors import UserError
from runner.remote import file_system

DEMO_SCHEME = "demo://"
_DEMO_FOLDER = Path(__file__).parent / "demo"


def digest(value: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Location:
    """An absolute local path or a remote URI. Names are literal: nothing is expanded as a pattern.

    It holds placeholders for a URL's credentials, so it may be stored and printed.
    """

    uri: str

    @classmethod
    def of(cls, uri: str | os.PathLike[str]) -> Location:
        text = os.fspath(uri).removeprefix("file://")
        if text.startswith(DEMO_SCHEME):
            return cls(str(_DEMO_FOLDER / text.removeprefix(DEMO_SCHEME)))
        if "://" not in text:
            return cls(os.path.abspath(os.path.expanduser(text)))
        if holds_credentials(text):
            raise UserError("A URI holds a password. Give credentials through the environment instead.")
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
        if not self.is_local:
            return file_system(self.uri)
        import fsspec

        return fsspec.filesystem("file")

    def exists(self) -> bool:
        return os.path.exists(self.uri) if self.is_local else self.fs.exists(self.uri)

    def entries(self) -> dict[str, dict[str, Any]]:
        """fsspec's details of what this folder holds, by name. A missing folder holds nothing."""
        try:
            listed = self.fs.ls(self.uri, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        own = self.fs._strip_protocol(self.uri)
        return {entry["name"].rpartition("/")[2]: entry for entry in listed if entry["name"].rstrip("/") != own}

    def names(self) -> list[str]:
        if not self.is_local:
            return sorted(self.entries())
        # Unlike a detailed listing, this cannot trip over a temporary file that vanishes meanwhile.
        try:
            return sorted(os.listdir(self.uri))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def open(self) -> Any:
        """For reading bytes."""
        if self.is_web:
            # A web server need not give a file's size, nor parts of it.
            with tempfile.NamedTemporaryFile(prefix="runner-") as copy:
                self.fs.get_file(self.uri, copy.name)
                return Path(copy.name).open("rb")
        return Path(self.uri).open("rb") if self.is_local else io.BufferedReader(self.fs.open(self.uri, "rb"), 1 << 16)

    def read(self, most: int | None = None) -> bytes:
        if most is not None:
            with self.open() as file:
                return file.read(most)
        return Path(self.uri).read_bytes() if self.is_local else self.fs.cat_file(self.uri)

    def read_json(self) -> Any:
        """The parsed file, or None if there is none."""
        try:
            return json.loads(self.read())
        except (FileNotFoundError, NotADirectoryError):
            return None

    def modified(self) -> float:
        """By the store's clock."""
        return os.path.getmtime(self.uri) if self.is_local else self.fs.modified(self.uri).timestamp()

    def checksum(self) -> str:
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def write(self, data: bytes, *, durable: bool = False) -> None:
        """Replace the file: a reader sees all of the old or all of the new. `durable` also survives a power cut."""
        if not self.is_local:
            self.fs.pipe_file(self.uri, data)
            return
        with self.writing(durable=durable) as file:
            file.write(data)

    @contextlib.contextmanager
    def writing(self, *, durable: bool = False, before: Callable[[], None] | None = None) -> Iterator[BinaryIO]:
        """As `write`, for contents that are too large for memory. A remote file goes through the temporary folder.

        `before` is called once all is written, just before the old file is replaced.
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
                with open(path := f"{folder}/upload", "wb") as upload:
                    yield upload
                publish(path)

    def copy_to(self, target: Location) -> None:
        """Copy a file that is never altered in place: on one disk as a hard link, in one bucket without a download."""
        if not self.is_local and self.uri.split("/")[:3] == target.uri.split("/")[:3]:
            self.fs.cp_file(self.uri, target.uri)
            return
        if self.is_local and target.is_local:
            os.makedirs(target.parent.uri, exist_ok=True)
            # It fails between two file systems, and for another user's file.
            with contextlib.suppress(OSError):
                os.link(os.path.realpath(self.uri), target.uri)
                return
        with self.open() as source, target.writing(durable=True) as file:
            shutil.copyfileobj(source, file)

    def sizes(self) -> dict[str, int]:
        """Bytes by relative path, of all files under this folder. Links are not followed."""
        if not self.is_local:
            prefix, listed = f"{self.fs._strip_protocol(self.uri)}/", self.fs.find(self.uri, detail=True)
            return {path.removeprefix(prefix): e["size"] for path, e in listed.items() if path.startswith(prefix)}
        found = {}
        for folder, _, names in os.walk(self.uri):
            for path in (os.path.join(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    found[os.path.relpath(path, self.uri)] = os.lstat(path).st_size
        return found

    def write_json(self, value: Any, *, durable: bool = False) -> None:
        self.write(_encode(value), durable=durable)

    def create_json(self, value: Any) -> bool:
        """Write the file only if there is none. Of several callers exactly one gets True."""
        try:
            if self.is_local:
                with self._staged(True, lambda staged: os.link(staged, self.uri)) as file:
                    file.write(_encode(value))
            else:
                self.fs.pipe_file(self.uri, _encode(value), mode="create")
        except OSError:
            # Some S3 servers report a lost race as a plain OSError, and a retried request loses to itself.
            if not self.exists():
                raise
            return not self.is_local and self.read() == _encode(value)
        return True

    def remove(self) -> None:
        """Delete this file or folder, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            if not self.is_local:
                # rm() would read brackets in a name as a pattern.
                for path in self.fs.find(self.uri):
                    with contextlib.suppress(FileNotFoundError):
                        self.fs.rm_file(path)
                # On Azure and GCS a store may have real folders, which outlast their files.
                if not set(self.uri) & set("*?[") and self.exists():
                    self.fs.rm(self.uri, recursive=True)
            elif os.path.isdir(self.uri) and not os.path.islink(self.uri):
                shutil.rmtree(self.uri)
            else:
                os.unlink(self.uri)

    @contextlib.contextmanager
    def _staged(self, durable: bool, publish: Callable[[str], None]) -> Iterator[BinaryIO]:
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


def holds_credentials(uri: str) -> bool:
    authority = uri.partition("://")[2].partition("/")[0]
    return ":" in authority.rpartition("@")[0]


def _encode(value: Any) -> bytes:
    return json.dumps(value, indent=1, allow_nan=False).encode() + b"\n"


def require_known_format(stored: dict[str, Any], newest: int, where: Location) -> None:
    if stored["format"] > newest:
        raise UserError(f"{where} has format {stored['format']}, and this runner reads up to {newest}. Upgrade runner.")


def slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:30].strip("-") or "run"
