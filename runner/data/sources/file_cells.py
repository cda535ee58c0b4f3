"""From what a record states for a file to that file: inside a shard, on its own, or a list of numbers."""

from __future__ import annotations

import base64
import re
import unicodedata
from typing import Any, NamedTuple

from runner.data.sources.paths import Finder, Found, Outside, inside
from runner.data.sources.records import cell_bytes, content_digest
from runner.media.files import MAX_FILE_BYTES
from runner.plugin import EmbeddedFile
from runner.plugin.config.data import SidecarFile
from runner.plugin.records import UnusableRecord
from runner.storage import Location


class Loose(NamedTuple):
    """A file of its own, whose digest is not known yet."""

    name: str
    found: Found


class MissingFile(UnusableRecord):
    """It may be there next time."""


def file_cell(value: Any, root: Location, beside: SidecarFile | None, finder: Finder) -> EmbeddedFile | Loose:
    if isinstance(value, EmbeddedFile) and not beside:
        return value
    if isinstance(value, list):
        return _inline_array(value)
    if isinstance(value, Location):
        root, value = root if value.uri.startswith(f"{root}/") else value.parent, value.uri
    stated = value.name if isinstance(value, EmbeddedFile) else str(value).strip()
    if len(stated) > 4096 or "\n" in stated:
        raise UnusableRecord(f': "{stated[:40]}…" is no path')
    try:
        if beside:
            root, stated = Location.of(beside.folder), _named_after(stated, root, beside)
        name = inside(root, stated)
    except Outside as reason:
        raise UnusableRecord(f": {stated} {reason}") from None
    if (found := finder.find((root / name).uri)) is None:
        raise MissingFile(f": {name} does not exist in {root}")
    if found.size > MAX_FILE_BYTES:
        raise UnusableRecord(f": {name} is larger than {MAX_FILE_BYTES >> 30} GiB")
    return Loose(unicodedata.normalize("NFC", name), found)


def _named_after(path: str, root: Location, beside: SidecarFile) -> str:
    parts = path.replace("\\", "/").split("/")
    if beside.marker is None:
        path = inside(root, path)
    elif beside.marker in parts:
        path = "/".join(parts[parts.index(beside.marker) :])
    else:
        raise Outside(f'lies in no folder "{beside.marker}"')
    return re.sub(r"\.[^./]*$", "", path) + beside.suffix


def _inline_array(numbers: list[Any]) -> EmbeddedFile:
    if (data := cell_bytes(numbers)) is None:
        raise UnusableRecord(" has a list where one file or an even array of numbers belongs")
    return EmbeddedFile("", ["inline", base64.b64encode(data).decode()], content_digest(data))
