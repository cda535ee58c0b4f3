"""Files at fsspec URIs, with what the run store relies on: whole writes, exclusive creation, fresh listings."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import UserError
from runner.remote import file_system

DEMO_SCHEME = "demo://"
_DEMO_FOLDER = Path(__file__).parent / "demo"


def digest(value: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Location:
    """An absolute local path or a remote URI. Names are literal: nothing is expanded as a pattern."""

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
        return cls(text.rstrip("/"))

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
        with self._staged(data, durable) as staged:
            os.replace(staged, self.uri)

    def write_json(self, value: Any, *, durable: bool = False) -> None:
        self.write(_encode(value), durable=durable)

    def create_json(self, value: Any) -> bool:
        """Write the file only if there is none. Of several callers exactly one gets True."""
        try:
            if self.is_local:
                with self._staged(_encode(value), durable=True) as staged:
                    os.link(staged, self.uri)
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
    def _staged(self, data: bytes, durable: bool) -> Iterator[Path]:
        folder = Path(self.uri).parent
        folder.mkdir(parents=True, exist_ok=True)
        staged = folder / f".{secrets.token_hex(16)}.tmp"
        try:
            with staged.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            yield staged
        finally:
            staged.unlink(missing_ok=True)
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
