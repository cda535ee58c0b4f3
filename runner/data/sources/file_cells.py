"""Resolves a record's file field, which may be a file inside a shard, a path, or a list of numbers."""

from __future__ import annotations

import base64
import re
import unicodedata
from typing import Any, NamedTuple

from runner.data.sources.paths import FileFinder, FileInfo, PathOutsideRoot, relative_path
from runner.data.sources.records import cell_bytes, content_digest
from runner.media.files import MAX_FILE_BYTES
from runner.plugin import EmbeddedFile
from runner.plugin.config.data import SidecarFile
from runner.plugin.records import UnusableRecord
from runner.storage import Location


class StandaloneFile(NamedTuple):
    """A file that is not inside a shard. Its checksum is computed later, by the indexer."""

    name: str
    info: FileInfo


class MissingFile(UnusableRecord):
    """A record refers to a file that does not exist. It may exist by the next start, so the scan is not cached."""


def file_cell(
    value: Any, root: Location, sidecar: SidecarFile | None, finder: FileFinder
) -> EmbeddedFile | StandaloneFile:
    """Return the file that a field refers to, or raise `UnusableRecord`.

    Paths are relative to `root`. With a `sidecar` rule, the result is the file whose name is derived from that path.
    """
    if isinstance(value, EmbeddedFile) and not sidecar:
        return value
    if isinstance(value, list):
        return _inline_array(value)
    if isinstance(value, Location):
        root, value = root if value.uri.startswith(f"{root}/") else value.parent, value.uri
    path = value.name if isinstance(value, EmbeddedFile) else str(value).strip()
    if len(path) > 4096 or "\n" in path:
        raise UnusableRecord(f': "{path[:40]}…" is not a path')
    try:
        if sidecar:
            root, path = Location.of(sidecar.folder), _sidecar_path(path, root, sidecar)
        name = relative_path(root, path)
    except PathOutsideRoot as reason:
        raise UnusableRecord(f": {path} {reason}") from None
    if (info := finder.find((root / name).uri)) is None:
        raise MissingFile(f": {name} does not exist in {root}")
    if info.size > MAX_FILE_BYTES:
        raise UnusableRecord(f": {name} is larger than {MAX_FILE_BYTES >> 30} GiB")
    return StandaloneFile(unicodedata.normalize("NFC", name), info)


def _sidecar_path(path: str, root: Location, sidecar: SidecarFile) -> str:
    parts = path.replace("\\", "/").split("/")
    if sidecar.marker is None:
        path = relative_path(root, path)
    elif sidecar.marker in parts:
        path = "/".join(parts[parts.index(sidecar.marker) :])
    else:
        raise PathOutsideRoot(f'is not inside a folder named "{sidecar.marker}"')
    return re.sub(r"\.[^./]*$", "", path) + sidecar.suffix


def _inline_array(numbers: list[Any]) -> EmbeddedFile:
    if (data := cell_bytes(numbers)) is None:
        raise UnusableRecord(" has a list where one file or a rectangular array of numbers is expected")
    return EmbeddedFile("", ["inline", base64.b64encode(data).decode()], content_digest(data))
