"""The files that a table names: where they are, and whether they have changed."""

from __future__ import annotations

import os
import posixpath
import secrets
import stat
import unicodedata
from typing import Any, NamedTuple

from runner.storage import Location

_STAMP_FIELDS = ("size", "ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created", "blob_id")
_WEB_VALIDATORS = ("ETag", "Last-Modified", "Content-MD5", "Digest")


class Outside(Exception):
    """A path that leaves its folder."""


class Found(NamedTuple):
    uri: str
    size: int
    stamp: str
    """What the store says that changes when the file does."""


def inside(folder: Location, stated: str) -> str:
    """A path as people write it, relative to the folder."""
    path = posixpath.normpath(stated.replace("\\", "/").removeprefix(f"{folder}/"))
    if path.startswith(("/", "../")) or path == ".." or ":/" in path:
        raise Outside(f"is outside {folder}. Make it relative to that, or set data.root")
    return path


class Finder:
    """A remote folder is listed once, since asking for each file would take a request."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, Found]] = {}
        self._asked: dict[str, dict[str, Any]] = {}

    def find(self, uri: str) -> Found | None:
        # macOS and other systems spell the same accent differently.
        spellings = [uri] if uri.isascii() else [uri, *(unicodedata.normalize(f, uri) for f in ("NFC", "NFD"))]
        return next(filter(None, map(self._remote if "://" in uri else _local, spellings)), None)

    def is_file(self, uri: str) -> bool:
        """This does not list the parent, which may be forbidden, or be no folder as with hf://datasets/OWNER."""
        place = Location(uri)
        if place.is_local:
            return self.find(uri) is not None
        # A web server shows a folder as a page.
        return self._details(place).get("type") == "file" and self._details(place).get("mimetype") != "text/html"

    def _details(self, place: Location) -> dict[str, Any]:
        if place.uri not in self._asked:
            try:
                self._asked[place.uri] = place.fs.info(place.uri)
            except FileNotFoundError:
                self._asked[place.uri] = {}
        return self._asked[place.uri]

    def _on_the_web(self, place: Location) -> Found | None:
        """A server may give no listing, size or validator. Without a validator the file is read at each start."""
        if not (details := self._details(place)):
            return None
        stamp = " ".join(str(details[field]) for field in _WEB_VALIDATORS if field in details) or secrets.token_hex(8)
        return Found(place.uri, details["size"] or 0, f"{details['size']} {stamp}")

    def _remote(self, uri: str) -> Found | None:
        if Location(uri).is_web:
            return self._on_the_web(Location(uri))
        folder, _, name = uri.rpartition("/")
        if folder not in self._listings:
            entries = Location(folder).entries().items()
            self._listings[folder] = {n: _listed(f"{folder}/{n}", e) for n, e in entries if e["type"] != "directory"}
        return self._listings[folder].get(name)


def _local(path: str) -> Found | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return Found(path, status.st_size, stamp) if stat.S_ISREG(status.st_mode) else None


def _listed(uri: str, entry: dict[str, Any]) -> Found:
    return Found(uri, entry["size"], " ".join(str(entry[field]) for field in _STAMP_FIELDS if field in entry))


def files_under(folder: Location) -> list[str]:
    """Relative paths in order, without hidden files and folders."""
    if not folder.is_local:
        prefix = f"{folder.fs._strip_protocol(folder.uri)}/"
        paths = (path.removeprefix(prefix) for path in folder.fs.find(folder.uri))
        return sorted(path for path in paths if not is_hidden(path))
    found, visited = [], set()
    for current, folders, names in os.walk(folder.uri, followlinks=True):
        if (real := os.path.realpath(current)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        # Reading a pipe or a device might never end.
        own = (path for name in names if not is_hidden(name) and not _is_special(path := os.path.join(current, name)))
        found += [path[len(folder.uri) :].lstrip("/") for path in own]
    return sorted(found)


def _is_special(path: str) -> bool:
    return not os.path.isfile(path) and os.path.exists(path)


def is_hidden(path: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.split("/"))
