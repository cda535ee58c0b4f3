"""Detects the layout of the data at a URI, and lists its tables or shards."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property, partial

from runner.data.sources import corpora, json_files, members, text_files
from runner.data.sources.paths import FileFinder, PathOutsideRoot, files_under, relative_path
from runner.data.sources.records import read_json_file
from runner.data.sources.table import read_table
from runner.errors import UserError, suggest
from runner.media.files import READER_VERSION
from runner.media.formats import may_hold
from runner.plugin import ReadOptions, Record, SourcePart
from runner.storage import Location

_METADATA_FILES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_SPLIT = re.compile(r"(?:^|[/_-])(train|test|validation|valid|val|dev)(?=[/_.-])")
_IN_ARROW_FOLDER = re.compile(r"\.(arrow|json|md)$")
_CAPTION_SUFFIXES = ("txt", "caption", "json")
_LAYOUT_SUFFIXES = {
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet",),
    "webdataset": (".tar", ".tar.gz", ".tgz"),
}


def _may_be_media(extension: str) -> bool:
    return any(may_hold(kind, extension) for kind in ("array", "image", "audio", "video"))


class LayoutDetector:
    """Finds the parts of a source.

    Each layout has a method that returns that layout's parts, or an empty list if the data is not in that layout.
    """

    def __init__(self, uri: str, pattern: str | None, root: str | None, version: int = READER_VERSION) -> None:
        self._version = version
        self._location, self._pattern, self._file_finder = Location.of(uri), pattern, FileFinder()
        self._is_file = self._file_finder.is_file(self._location.uri)
        self._folder = self._location.parent if self._is_file else self._location
        self._root = Location.of(root) if root else self._folder

    def parts(self, layout: str, *, is_table: bool = False) -> list[SourcePart]:
        """Return the parts of the given layout, or for "auto" those of the first layout that matches.

        With `is_table`, a single file is read as a table whatever its extension.
        """
        if not self._location.exists():
            raise UserError(f"{self._location} does not exist.")
        if self._is_file and self._pattern:
            raise UserError(f"data.files chooses among the files of a folder, but {self._location} is one file.")
        if self._is_file and is_table:
            return [SourcePart(self._location, read_table)]
        detectors: dict[str, list[Callable[[], list[SourcePart]]]] = {
            "folder": [self._metadata, self._captioned, *([self._csv] if self._is_file else [])],
            "arrow": [partial(self._arrow, explicit=True)],
            "csv": [self._csv],
            "json": [self._json],
            "parquet": [self._parquet],
            "webdataset": [self._tars],
            "text": [self._text],
            "lmdb": [partial(self._lmdb, explicit=True)],
            "auto": [self._metadata, self._parquet, self._tars, self._lmdb, self._captioned, self._csv, self._json],
        }
        if self._version > 1:
            # This order detects the same layout as reader version 1 does, except where that version is wrong.
            detectors["folder"] += [self._libritts, self._unusual_captioned, self._uncaptioned]
            detectors["auto"] = [
                *(self._metadata, self._common_voice, self._arrow, self._parquet, self._tars, self._lmdb),
                *(self._captioned, self._libritts, self._csv, self._unusual_captioned, self._json, self._uncaptioned),
            ]
        for detect in detectors[layout]:
            if found := detect():
                return found
        what = "table, shards or captioned media" if layout == "auto" else f'data of the type "{layout}"'
        hint = "" if self._is_file else " A folder of media needs a metadata.csv, or a .txt beside each file."
        if layout == "auto" and any(path.lower().endswith(".txt") for path in self._paths):
            hint += ' To train a language model on the .txt files, set data.type = "text".'
        raise UserError(f"{self._location} holds no {what}.{hint if layout in ('auto', 'folder') else ''}")

    @cached_property
    def _paths(self) -> list[str]:
        paths = [self._location.name] if self._is_file else files_under(self._location)
        if self._pattern is None:
            return paths
        if not (chosen := [path for path in paths if fnmatchcase(path, self._pattern)]):
            hint = suggest(self._pattern, paths[:1000], "It has")
            raise UserError(f'data.files: "{self._pattern}" matches nothing in {self._location}. {hint}')
        return chosen

    def _paths_with_suffix(self, *suffixes: str) -> list[str]:
        """Return the paths with one of these suffixes. Files of several splits are an error without `data.files`."""
        paths = [path for path in self._paths if self._without_query(path).lower().endswith(suffixes)]
        splits = sorted({match[1] for path in paths if (match := _SPLIT.search(path.lower()))})
        if len(splits) > 1 and self._pattern is None:
            raise UserError(
                f"{self._location} holds several splits: {', '.join(splits)}. "
                'Choose with data.files, as in "*train*", or take all with "*".'
            )
        return paths

    def _without_query(self, path: str) -> str:
        return path.partition("?")[0] if self._location.is_web else path

    def _shard(self, path: str, read: Callable[[Location, ReadOptions], Iterator[Record]]) -> SourcePart:
        file = self._folder / path
        if (found := self._file_finder.find(file.uri)) is None:
            raise UserError(f"{file} does not exist.")
        return SourcePart(file, read, found.stamp, found.size)

    def _metadata(self) -> list[SourcePart]:
        """Find the metadata file of a folder in Hugging Face's ImageFolder or AudioFolder layout."""
        if self._is_file or self._pattern:
            return []
        names = [name for name in _METADATA_FILES if (self._location / name).exists()]
        if len(names) > 1:
            raise UserError(f"{self._location} has both {names[0]} and {names[1]}. Name one of them in data.uri.")
        return LayoutDetector((self._location / names[0]).uri, None, None, self._version).parts("auto") if names else []

    def _common_voice(self) -> list[SourcePart]:
        if self._is_file or self._pattern or not (self._location / "clips").exists():
            return []
        tables = [table for name in corpora.COMMON_VOICE_TABLES if (table := self._location / name).exists()]
        heads = (table.read(most=4096).decode("utf-8-sig", "replace") for table in tables)
        if not any(corpora.is_common_voice(text.split()) for text in heads):
            return []
        # Use train.tsv even if it is edited or empty, since validated.tsv also holds the test rows.
        note = f"Common Voice: training on {tables[0].name}. To take another table, name it in data.uri."
        return [SourcePart(tables[0], read_table, note=note)]

    def _libritts(self) -> list[SourcePart]:
        return corpora.libritts_parts(self._folder, self._paths, chosen=self._pattern is not None)

    def _captioned(self, is_media: Callable[[str], bool] = members.MEDIA_SUFFIXES.__contains__) -> list[SourcePart]:
        split = [(stem, suffix.lower()) for stem, _, suffix in (path.rpartition(".") for path in self._paths)]
        captioned = {stem for stem, suffix in split if suffix in _CAPTION_SUFFIXES}
        if not any(
            stem in captioned and suffix not in _CAPTION_SUFFIXES and is_media(suffix) for stem, suffix in split
        ):
            return []
        return [SourcePart(self._folder, partial(members.read_captioned, self._paths), folder=self._folder)]

    def _unusual_captioned(self) -> list[SourcePart]:
        """Find captioned media in less common formats. Unreadable formats match too, so that each file is reported."""
        has_lines = any(path.lower().endswith((".jsonl", ".ndjson")) for path in self._paths)
        has_texts = any(path.lower().endswith((".txt", ".caption")) for path in self._paths)
        return [] if has_lines else self._captioned(bool if has_texts else _may_be_media)

    def _uncaptioned(self) -> list[SourcePart]:
        if not any(_may_be_media(path.rpartition(".")[2].lower()) for path in self._paths):
            return []
        return [SourcePart(self._folder, partial(members.read_uncaptioned, self._paths), folder=self._folder)]

    def _csv(self) -> list[SourcePart]:
        return [
            SourcePart(self._folder / path, read_table) for path in self._paths_with_suffix(*_LAYOUT_SUFFIXES["csv"])
        ]

    def _json(self) -> list[SourcePart]:
        if self._is_file and self._location.name.lower().endswith((".txt", ".list")):
            return [SourcePart(self._location, self._read_txt)]
        if lines := self._paths_with_suffix(".jsonl", ".ndjson"):
            return [SourcePart(self._folder / path, json_files.read_json_lines) for path in lines]
        paths = [path for path in self._paths if path.lower().endswith(".json")]
        if len(paths) > 1:
            return [SourcePart(self._folder, partial(json_files.read_each, paths), folder=self._folder)]
        return [SourcePart(self._folder / path, json_files.read_json) for path in paths]

    def _read_txt(self, file: Location, options: ReadOptions) -> Iterator[Record]:
        """Read a .txt file as text if the model can train on that alone, and otherwise as a list of JSON files."""
        if options.verbatim and not options.required and "text" in options.names:
            return text_files.read_lines(file, options)
        return json_files.read_listed(self._root, file, options)

    def _text(self) -> list[SourcePart]:
        if self._is_file:
            return [SourcePart(self._location, text_files.read_lines)]
        paths = self._paths if self._pattern else self._paths_with_suffix(".txt")
        return [SourcePart(self._folder, partial(text_files.read_documents, paths), folder=self._folder)] * bool(paths)

    def _parquet(self) -> list[SourcePart]:
        if not (paths := self._paths_with_suffix(*_LAYOUT_SUFFIXES["parquet"])):
            return []
        from runner.data.sources.columnar import read_parquet

        return [self._shard(path, read_parquet) for path in paths]

    def _arrow(self, *, explicit: bool = False) -> list[SourcePart]:
        if not (paths := self._paths_with_suffix(".arrow")):
            return []
        from runner.data.sources.columnar import read_arrow

        if not self._is_file:
            saved = {folder: self._saved_shards(folder) for folder in {path.rpartition("/")[0] for path in paths}}
            is_saved = any(shards is not None for shards in saved.values())
            if not (explicit or is_saved or all(map(_IN_ARROW_FOLDER.search, self._paths))):
                return []
            listed = [path for folder in sorted(saved) for path in saved[folder] or ()]
            paths = [path for path in listed if not self._pattern or path in paths] or paths
        return [self._shard(path, read_arrow) for path in paths]

    def _saved_shards(self, folder: str) -> list[str] | None:
        """Return the shards that `save_to_disk` listed in the folder's state.json, or None if there is no such file.

        Other Arrow files in the folder are caches of `Dataset.map`, or are left from an earlier save.
        """
        prefix = folder and f"{folder}/"
        if not (file := self._folder / f"{prefix}state.json").exists():
            return None
        state = read_json_file(file)
        try:
            return [prefix + relative_path(self._folder, entry["filename"]) for entry in state.get("_data_files", ())]
        except (AttributeError, KeyError, TypeError, PathOutsideRoot):
            raise UserError(f"{file} does not list its Arrow files as save_to_disk does.") from None

    def _tars(self) -> list[SourcePart]:
        return [
            self._shard(path, members.read_tar) for path in self._paths_with_suffix(*_LAYOUT_SUFFIXES["webdataset"])
        ]

    def _lmdb(self, *, explicit: bool = False) -> list[SourcePart]:
        paths = set(self._paths)
        candidates = [p for p in paths if f"{p}-info.json" in paths or p.endswith((".lmdb", ".mdb"))]
        found = sorted(path for path in candidates if not path.endswith("lock.mdb"))
        if self._is_file and (explicit or Location(f"{self._location}-info.json").exists()):
            found = [self._location.name]
        if not found:
            return []
        if not self._location.is_local:
            raise UserError(
                f"LMDB needs a file system that it can map, so copy {self._location} to a disk or a volume."
            )
        from runner.data.sources.lmdb_files import SIDECAR_SUFFIXES, read_lmdb

        parts = []
        for path in found:
            file = Location((self._folder / path).uri.removesuffix("/data.mdb"))
            watched = [(self._folder / path).uri, *(file.uri + suffix for suffix in SIDECAR_SUFFIXES)]
            parts.append(SourcePart(file, read_lmdb, str([*map(self._file_finder.find, watched)])))
        return parts
