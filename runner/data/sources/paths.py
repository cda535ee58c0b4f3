"""Finds the files that a table refers to, with the metadata that shows whether they have changed."""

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


class PathOutsideRoot(Exception):
    """A path points outside the folder that it must stay in."""


class FileInfo(NamedTuple):
    """A file that exists."""

    uri: str
    size: int
    stamp: str
    """Metadata that changes whenever the file does, such as its size and modification time, or its ETag."""


def relative_path(folder: Location, written: str) -> str:
    """Normalize a user-written path and return it relative to the folder, or raise `PathOutsideRoot`."""
    path = posixpath.normpath(written.replace("\\", "/").removeprefix(f"{folder}/"))
    if path.startswith(("/", "../")) or path == ".." or ":/" in path:
        raise PathOutsideRoot(f"is outside {folder}. Make it relative to that folder, or set data.root")
    return path


class FileFinder:
    """Looks up files by URI. Each remote folder is listed once, which avoids one request per file."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, FileInfo]] = {}
        self._info_cache: dict[str, dict[str, Any]] = {}

    def find(self, uri: str) -> FileInfo | None:
        """Return the file's metadata, or None if it does not exist."""
        # macOS stores accented names in Unicode's NFD form, and other systems in NFC.
        spellings = [uri] if uri.isascii() else [uri, *(unicodedata.normalize(f, uri) for f in ("NFC", "NFD"))]
        return next(filter(None, map(self._remote if "://" in uri else _local, spellings)), None)

    def is_file(self, uri: str) -> bool:
        """Whether the URI is a file.

        This does not list the parent, which may be forbidden or may not be a folder, as with hf://datasets/OWNER.
        """
        location = Location(uri)
        if location.is_local:
            return self.find(uri) is not None
        # A web server returns a folder as an HTML page.
        return self._info(location).get("type") == "file" and self._info(location).get("mimetype") != "text/html"

    def _info(self, location: Location) -> dict[str, Any]:
        if location.uri not in self._info_cache:
            try:
                self._info_cache[location.uri] = location.fs.info(location.uri)
            except FileNotFoundError:
                self._info_cache[location.uri] = {}
        return self._info_cache[location.uri]

    def _web_file(self, location: Location) -> FileInfo | None:
        """Look up a file on a web server, which may provide no listing, size or validator such as an ETag.

        Without a validator the stamp is random, so the file is read again at every start.
        """
        if not (info := self._info(location)):
            return None
        stamp = " ".join(str(info[field]) for field in _WEB_VALIDATORS if field in info) or secrets.token_hex(8)
        return FileInfo(location.uri, info["size"] or 0, f"{info['size']} {stamp}")

    def _remote(self, uri: str) -> FileInfo | None:
        if Location(uri).is_web:
            return self._web_file(Location(uri))
        folder, _, name = uri.rpartition("/")
        if folder not in self._listings:
            entries = Location(folder).entries().items()
            self._listings[folder] = {
                n: _from_listing(f"{folder}/{n}", e) for n, e in entries if e["type"] != "directory"
            }
        return self._listings[folder].get(name)


def _local(path: str) -> FileInfo | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return FileInfo(path, status.st_size, stamp) if stat.S_ISREG(status.st_mode) else None


def _from_listing(uri: str, entry: dict[str, Any]) -> FileInfo:
    return FileInfo(uri, entry["size"], " ".join(str(entry[field]) for field in _STAMP_FIELDS if field in entry))


def files_under(folder: Location) -> list[str]:
    """Return the sorted relative paths of all files under the folder, except hidden files and folders."""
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
        # Skip pipes and devices, since reading them might never end.
        files = (path for name in names if not is_hidden(name) and not _is_special(path := os.path.join(current, name)))
        found += [path[len(folder.uri) :].lstrip("/") for path in files]
    return sorted(found)


def _is_special(path: str) -> bool:
    return not os.path.isfile(path) and os.path.exists(path)


def is_hidden(path: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.split("/"))
