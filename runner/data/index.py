"""The list of a data set's rows, and its fingerprint. No torch here: the control half uses it too."""

from __future__ import annotations

import posixpath
import unicodedata
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

from runner.data.table import read_table
from runner.errors import UserError, listing
from runner.manifest.kinds import Column
from runner.storage import Location, digest

Row = Mapping[str, str]
"""Cells by role. A file's cell is its path below the index's root."""

_STAMP_FIELDS = ("size", "mtime", "created", "ETag", "etag", "LastModified", "last_modified", "generation")


@dataclass(frozen=True)
class Index:
    root: Location
    rows: list[Row]
    file_roles: tuple[str, ...]
    stamps: dict[str, str]
    """For each file, what its store says that changes when the file does."""

    def label(self, number: int) -> str:
        """How a message names a row."""
        row = self.rows[number]
        return next((row[role] for role in self.file_roles if row.get(role)), f"row {number + 1}")

    def fingerprint(self, cache_folder: Location) -> str:
        """A hash of the rows and their files' contents, so a copy of the data has the same one.

        The files are read only if their sizes and times are new to the cache.
        """
        memo = cache_folder / "fingerprints" / f"{digest([self.root.uri, self.rows, self.stamps])}.json"
        if known := memo.read_json():
            return known
        paths = list(self.stamps)
        contents: dict[str, str] = {}
        with ThreadPoolExecutor(16) as pool:
            for start in range(0, len(paths), 4096):
                batch = paths[start : start + 4096]
                contents.update(zip(batch, pool.map(lambda path: (self.root / path).checksum(), batch), strict=True))
        fingerprint = digest([self.rows, contents])
        memo.write_json(fingerprint, durable=True)
        return fingerprint


def index_folder(uri: str, columns: Mapping[str, Column]) -> Index:
    """A folder with metadata.csv, or the table itself."""
    given = Location.of(uri)
    table = given if given.name.lower().endswith((".csv", ".tsv")) else given / "metadata.csv"
    if not table.exists():
        missing = given if table == given or not given.exists() else table
        names = ",".join(column.default_name for column in columns.values())
        raise UserError(f"data.uri: {missing} does not exist. Name a folder with a metadata.csv of {names}.")
    root = table.parent
    file_roles = tuple(role for role, column in columns.items() if column.is_file)

    @cache
    def files_in(folder: str) -> dict[str, tuple[str, str]]:
        entries = (root / folder if folder else root).entries()
        files = {name: (name, _stamp(root, e)) for name, e in entries.items() if e["type"] != "directory"}
        # macOS and other systems spell the same accent differently.
        return {unicodedata.normalize("NFC", name): file for name, file in files.items()} | files

    rows: list[Row] = []
    stamps, mistakes = {}, []
    for line, row in read_table(table, columns):
        for role in filter(row.get, file_roles):
            path = posixpath.normpath(row[role].replace("\\", "/")).removeprefix(f"{root}/")
            folder, name = posixpath.split(path)
            if path.startswith(("/", "../")) or path[1:3] == ":/":
                mistakes.append(f"line {line}: {row[role]} is outside the folder. Give a path relative to the table")
            elif found := files_in(folder).get(name) or files_in(folder).get(unicodedata.normalize("NFC", name)):
                row[role] = posixpath.join(folder, found[0])
                stamps[row[role]] = found[1]
            else:
                mistakes.append(f"line {line}: {row[role]} does not exist")
        rows.append(row)
    if mistakes:
        raise UserError(f"{table} cannot be used:\n{listing(mistakes)}")
    return Index(root, rows, file_roles, stamps)


def _stamp(root: Location, entry: dict[str, Any]) -> str:
    if entry.get("islink") and Location(entry["name"]).exists():
        entry = root.fs.info(entry["name"])
    return " ".join(str(entry[field]) for field in _STAMP_FIELDS if field in entry)
