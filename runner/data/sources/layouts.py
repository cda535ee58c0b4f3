"""Finds the tables or shards of each layout at a URI."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property, partial

from runner.data.sources import corpora, json_files, members
from runner.data.sources.paths import Finder, Outside, files_under, inside
from runner.data.sources.records import read_json_file
from runner.data.sources.table import read_table
from runner.errors import UserError, suggest
from runner.media.files import READER_VERSION
from runner.media.formats import may_hold
from runner.plugin import ReadOptions, Record, SourcePart
from runner.storage import Location

_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_SPLIT = re.compile(r"(?:^|[/_-])(train|test|validation|valid|val|dev)(?=[/_.-])")
_IN_ARROW_FOLDER = re.compile(r"\.(arrow|json|md)$")
_CAPTIONS = ("txt", "caption", "json")
_ENDINGS = {
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet",),
    "webdataset": (".tar", ".tar.gz", ".tgz"),
}


def _may_be_media(extension: str) -> bool:
    return any(may_hold(kind, extension) for kind in ("array", "image", "audio", "video"))


class Layouts:
    """Each method gives the parts of its layout that are there, if any."""

    def __init__(self, uri: str, pattern: str | None, root: str | None, version: int = READER_VERSION) -> None:
        self._version = version
        self._place, self._pattern, self._finder = Location.of(uri), pattern, Finder()
        self._is_file = self._finder.is_file(self._place.uri)
        self._folder = self._place.parent if self._is_file else self._place
        self._root = Location.of(root) if root else self._folder

    def parts(self, layout: str, *, is_table: bool = False) -> list[SourcePart]:
        """`is_table` says that one file is a table, whatever its extension."""
        if not self._place.exists():
            raise UserError(f"{self._place} does not exist.")
        if self._is_file and self._pattern:
            raise UserError(f"data.files chooses among the files of a folder, but {self._place} is one file.")
        if self._is_file and is_table:
            return [SourcePart(self._place, read_table)]
        tries: dict[str, list[Callable[[], list[SourcePart]]]] = {
            "folder": [self._metadata, self._captioned, *([self._csv] if self._is_file else [])],
            "arrow": [partial(self._arrow, stated=True)],
            "csv": [self._csv],
            "json": [self._json],
            "parquet": [self._parquet],
            "webdataset": [self._tars],
            "lmdb": [partial(self._lmdb, stated=True)],
            "auto": [self._metadata, self._parquet, self._tars, self._lmdb, self._captioned, self._csv, self._json],
        }
        if self._version > 1:
            # What the first version reads as one layout is read as that still, unless that was a misreading.
            tries["folder"] += [self._libritts, self._unusual_captioned, self._uncaptioned]
            tries["auto"] = [
                *(self._metadata, self._common_voice, self._arrow, self._parquet, self._tars, self._lmdb),
                *(self._captioned, self._libritts, self._csv, self._unusual_captioned, self._json, self._uncaptioned),
            ]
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
        paths = [path for path in self._paths if self._without_query(path).lower().endswith(endings)]
        splits = sorted({match[1] for path in paths if (match := _SPLIT.search(path.lower()))})
        if len(splits) > 1 and self._pattern is None:
            raise UserError(
                f"{self._place} holds several splits: {', '.join(splits)}. "
                'Choose with data.files, as in "*train*", or take all with "*".'
            )
        return paths

    def _without_query(self, path: str) -> str:
        return path.partition("?")[0] if self._place.is_web else path

    def _shard(self, path: str, read: Callable[[Location, ReadOptions], Iterator[Record]]) -> SourcePart:
        file = self._folder / path
        if (found := self._finder.find(file.uri)) is None:
            raise UserError(f"{file} does not exist.")
        return SourcePart(file, read, found.stamp, found.size)

    def _metadata(self) -> list[SourcePart]:
        if self._is_file or self._pattern:
            return []
        names = [name for name in _METADATA if (self._place / name).exists()]
        if len(names) > 1:
            raise UserError(f"{self._place} has both {names[0]} and {names[1]}. Name one of them in data.uri.")
        return Layouts((self._place / names[0]).uri, None, None, self._version).parts("auto") if names else []

    def _common_voice(self) -> list[SourcePart]:
        if self._is_file or self._pattern or not (self._place / "clips").exists():
            return []
        tables = [table for name in corpora.COMMON_VOICE_TABLES if (table := self._place / name).exists()]
        beginnings = (table.read(most=4096).decode("utf-8-sig", "replace") for table in tables)
        if not any(corpora.is_common_voice(text.split()) for text in beginnings):
            return []
        # Even an edited or empty train.tsv is taken, since validated.tsv holds the test rows too.
        note = f"Common Voice: training on {tables[0].name}. To take another table, name it in data.uri."
        return [SourcePart(tables[0], read_table, note=note)]

    def _libritts(self) -> list[SourcePart]:
        return corpora.libritts_parts(self._folder, self._paths, chosen=self._pattern is not None)

    def _captioned(self, is_media: Callable[[str], bool] = members.MEDIA.__contains__) -> list[SourcePart]:
        split = [(stem, ending.lower()) for stem, _, ending in (path.rpartition(".") for path in self._paths)]
        captioned = {stem for stem, ending in split if ending in _CAPTIONS}
        if not any(stem in captioned and ending not in _CAPTIONS and is_media(ending) for stem, ending in split):
            return []
        return [SourcePart(self._folder, partial(members.read_captioned, self._paths), folder=self._folder)]

    def _unusual_captioned(self) -> list[SourcePart]:
        """Also where nothing can read the captioned files, so that each is reported with that reason."""
        has_lines = any(path.lower().endswith((".jsonl", ".ndjson")) for path in self._paths)
        has_texts = any(path.lower().endswith((".txt", ".caption")) for path in self._paths)
        return [] if has_lines else self._captioned(bool if has_texts else _may_be_media)

    def _uncaptioned(self) -> list[SourcePart]:
        if not any(_may_be_media(path.rpartition(".")[2].lower()) for path in self._paths):
            return []
        return [SourcePart(self._folder, partial(members.read_uncaptioned, self._paths), folder=self._folder)]

    def _csv(self) -> list[SourcePart]:
        return [SourcePart(self._folder / path, read_table) for path in self._ending(*_ENDINGS["csv"])]

    def _json(self) -> list[SourcePart]:
        if self._is_file and self._place.name.lower().endswith((".txt", ".list")):
            return [SourcePart(self._place, partial(json_files.read_listed, self._root))]
        if lines := self._ending(".jsonl", ".ndjson"):
            return [SourcePart(self._folder / path, json_files.read_json_lines) for path in lines]
        paths = [path for path in self._paths if path.lower().endswith(".json")]
        if len(paths) > 1:
            return [SourcePart(self._folder, partial(json_files.read_each, paths), folder=self._folder)]
        return [SourcePart(self._folder / path, json_files.read_json) for path in paths]

    def _parquet(self) -> list[SourcePart]:
        if not (paths := self._ending(*_ENDINGS["parquet"])):
            return []
        from runner.data.sources.columnar import read_parquet

        return [self._shard(path, read_parquet) for path in paths]

    def _arrow(self, *, stated: bool = False) -> list[SourcePart]:
        if not (paths := self._ending(".arrow")):
            return []
        from runner.data.sources.columnar import read_arrow

        if not self._is_file:
            saved = {folder: self._saved_shards(folder) for folder in {path.rpartition("/")[0] for path in paths}}
            is_saved = any(shards is not None for shards in saved.values())
            if not (stated or is_saved or all(map(_IN_ARROW_FOLDER.search, self._paths))):
                return []
            listed = [path for folder in sorted(saved) for path in saved[folder] or ()]
            paths = [path for path in listed if not self._pattern or path in paths] or paths
        return [self._shard(path, read_arrow) for path in paths]

    def _saved_shards(self, folder: str) -> list[str] | None:
        """Those that `save_to_disk` lists. Other Arrow files there are caches of `map`, or from an earlier save."""
        prefix = folder and f"{folder}/"
        if not (file := self._folder / f"{prefix}state.json").exists():
            return None
        state = read_json_file(file)
        try:
            return [prefix + inside(self._folder, entry["filename"]) for entry in state.get("_data_files", ())]
        except (AttributeError, KeyError, TypeError, Outside):
            raise UserError(f"{file} does not list its Arrow files as save_to_disk does.") from None

    def _tars(self) -> list[SourcePart]:
        return [self._shard(path, members.read_tar) for path in self._ending(*_ENDINGS["webdataset"])]

    def _lmdb(self, *, stated: bool = False) -> list[SourcePart]:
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
            parts.append(SourcePart(file, read_lmdb, str([*map(self._finder.find, watched)])))
        return parts
