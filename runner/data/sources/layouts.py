"""Finds the tables or shards of each layout at a URI."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property, partial

from runner.data.sources import json_files, members
from runner.data.sources.paths import Finder, files_under
from runner.data.sources.records import Part, Record, Wanted
from runner.data.sources.table import read_table
from runner.errors import UserError, suggest
from runner.storage import Location

_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_SPLIT = re.compile(r"(?:^|[/_-])(train|test|validation|valid|val|dev)(?=[/_.-])")
_ENDINGS = {
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet",),
    "webdataset": (".tar", ".tar.gz", ".tgz"),
}


class Layouts:
    """Each method gives the parts of its layout that are there, if any."""

    def __init__(self, uri: str, pattern: str | None, root: str | None) -> None:
        self._place, self._pattern, self._finder = Location.of(uri), pattern, Finder()
        self._is_file = self._finder.find(self._place.uri) is not None
        self._folder = self._place.parent if self._is_file else self._place
        self._root = Location.of(root) if root else self._folder

    def parts(self, layout: str) -> list[Part]:
        if not self._place.exists():
            raise UserError(f"{self._place} does not exist.")
        if self._is_file and self._pattern:
            raise UserError(f"data.files chooses among the files of a folder, but {self._place} is one file.")
        tries: dict[str, list[Callable[[], list[Part]]]] = {
            "folder": [self._metadata, self._captioned, *([self._csv] if self._is_file else [])],
            "csv": [self._csv],
            "json": [self._json],
            "parquet": [self._parquet],
            "webdataset": [self._tars],
            "lmdb": [partial(self._lmdb, stated=True)],
            "auto": [self._metadata, self._parquet, self._tars, self._lmdb, self._captioned, self._csv, self._json],
        }
        for attempt in tries[layout]:
            if found := attempt():
                return found
        what = "table, shards or captioned media" if layout == "auto" else f'data of the type "{layout}"'
        hint = "" if self._is_file else " A folder of media needs a metadata.csv, or a .txt beside each file."
        raise UserError(f"{self._place} holds no {what}.{hint if layout in ('auto', 'folder') else ''}")

    @cached_property
    def _paths(self) -> list[str]:
        paths = [self._place.name] if self._is_file else files_under(self._place)
        if self._pattern is None:
            return paths
        if not (chosen := [path for path in paths if fnmatchcase(path, self._pattern)]):
            hint = suggest(self._pattern, paths[:1000], "It has")
            raise UserError(f'data.files: "{self._pattern}" matches nothing in {self._place}. {hint}')
        return chosen

    def _ending(self, *endings: str) -> list[str]:
        paths = [path for path in self._paths if path.lower().endswith(endings)]
        splits = sorted({match[1] for path in paths if (match := _SPLIT.search(path.lower()))})
        if len(splits) > 1 and self._pattern is None:
            raise UserError(
                f"{self._place} holds several splits: {', '.join(splits)}. "
                'Choose with data.files, as in "*train*", or take all with "*".'
            )
        return paths

    def _shard(self, path: str, read: Callable[[Location, Wanted], Iterator[Record]]) -> Part:
        file = self._folder / path
        if (found := self._finder.find(file.uri)) is None:
            raise UserError(f"{file} does not exist.")
        return Part(file, read, found.stamp, found.size)

    def _metadata(self) -> list[Part]:
        if self._is_file or self._pattern:
            return []
        names = [name for name in _METADATA if (self._place / name).exists()]
        if len(names) > 1:
            raise UserError(f"{self._place} has both {names[0]} and {names[1]}. Name one of them in data.uri.")
        return Layouts((self._place / names[0]).uri, None, None).parts("auto") if names else []

    def _captioned(self) -> list[Part]:
        split = [path.rpartition(".") for path in self._paths]
        media = {stem for stem, _, ending in split if ending.lower() in members.MEDIA}
        if not any(stem in media and ending.lower() in ("txt", "caption", "json") for stem, _, ending in split):
            return []
        return [Part(self._folder, partial(members.read_captioned, self._paths), folder=self._folder)]

    def _csv(self) -> list[Part]:
        return [Part(self._folder / path, read_table) for path in self._ending(*_ENDINGS["csv"])]

    def _json(self) -> list[Part]:
        if self._is_file and self._place.name.lower().endswith((".txt", ".list")):
            return [Part(self._place, partial(json_files.read_listed, self._root))]
        if lines := self._ending(".jsonl", ".ndjson"):
            return [Part(self._folder / path, json_files.read_json_lines) for path in lines]
        paths = [path for path in self._paths if path.lower().endswith(".json")]
        if len(paths) > 1:
            return [Part(self._folder, partial(json_files.read_each, paths), folder=self._folder)]
        return [Part(self._folder / path, json_files.read_json) for path in paths]

    def _parquet(self) -> list[Part]:
        if not (paths := self._ending(*_ENDINGS["parquet"])):
            return []
        from runner.data.sources.parquet import read_parquet

        return [self._shard(path, read_parquet) for path in paths]

    def _tars(self) -> list[Part]:
        return [self._shard(path, members.read_tar) for path in self._ending(*_ENDINGS["webdataset"])]

    def _lmdb(self, *, stated: bool = False) -> list[Part]:
        paths = set(self._paths)
        described = [p for p in paths if f"{p}-info.json" in paths or p.endswith((".lmdb", ".mdb"))]
        found = sorted(path for path in described if not path.endswith("lock.mdb"))
        if self._is_file and (stated or Location(f"{self._place}-info.json").exists()):
            found = [self._place.name]
        if not found:
            return []
        if not self._place.is_local:
            raise UserError(f"LMDB needs a file system that it can map, so copy {self._place} to a disk or a volume.")
        from runner.data.sources.lmdb_files import SIDE_FILES, read_lmdb

        parts = []
        for path in found:
            file = Location((self._folder / path).uri.removesuffix("/data.mdb"))
            watched = [(self._folder / path).uri, *(file.uri + ending for ending in SIDE_FILES)]
            parts.append(Part(file, read_lmdb, str([*map(self._finder.find, watched)])))
        return parts
