"""Builds the index: reads every source in batches, hashes the contents, and stores the result in the cache.

Each part of a source (a table, a folder or a shard) is scanned into an Arrow stream, and the streams are concatenated.
A self-contained shard's scan is cached, so an unchanged shard is read only once. Tables that refer to standalone files
are scanned at every start, but the files' checksums are cached.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from runner.data.cache import content_store
from runner.data.cache.digests import ChecksumCache
from runner.data.index import SourceRange, Summary, batch_keys, schema
from runner.data.messages import pluralize
from runner.data.progress import Progress
from runner.data.sources.file_cells import StandaloneFile
from runner.data.sources.reading import SourceReader, check_usable_rows, describe_unused_files, readings
from runner.data.sources.records import unhashed_digest
from runner.data.sources.roles import JOINED_NOTE
from runner.data.sources.tally import Tally
from runner.data.sources.text_cells import JsonCell
from runner.plugin import Column, DataSource, EmbeddedFile, SourcePart
from runner.storage import Location, digest

_SCAN_FORMAT = 1
INDEX_FOLDER = "index"
_BATCH_ROWS = 16384
_TABLE_SHARD_ROWS = 1024
_SUMMARY_FORMAT = 2
_ALWAYS_HASHED_ROWS, _ALWAYS_HASHED_BYTES = 10_000, 1 << 30
_to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class _Scan:
    """The rows of one source part, in an Arrow stream on the local disk."""

    file: Path
    stats: Tally
    cacheable: bool
    """Whether its rows depend on nothing but its shard, so that the scan can be cached."""


def build_index(spec: DataSource, columns: Mapping[str, Column], cache: Location, *, strict: bool = True) -> Summary:
    """Index the data, reusing what is in the cache, and return the summary.

    Too many unusable rows are an error. If `strict` is false, reporting them is left to the caller.
    """
    sources = readings(spec, columns)
    if spec.cache is False and not (_is_small(sources) if spec.checksums == "auto" else spec.checksums):
        sources = [source._replace(roles=source.roles.without_checksums()) for source in sources]
    with tempfile.TemporaryDirectory(prefix="runner-index-") as scratch:
        summary = _Indexer(columns, cache, Path(scratch)).run(sources)
    if strict or not summary.rows:
        counts = (summary.rows, summary.unusable, summary.problems, summary.filtered)
        check_usable_rows(spec, *counts, unused=describe_unused_files(summary.ignored_files, summary.ignored, columns))
    return summary


def _is_small(sources: list[SourceReader]) -> bool:
    """Whether hashing every file would take only seconds. The scan stops as soon as a limit is passed."""
    parts = [(source.roles, part) for source in sources for part in source.parts]
    size = sum(part.size for _, part in parts)
    table_rows = (row for roles, part in parts if not part.stamp for row in roles.rows(part, Tally()))
    for rows, (_, cells) in enumerate(table_rows, 1):
        size += sum(entry.info.size for entry in _entries(cells) if isinstance(entry, StandaloneFile))
        if rows > _ALWAYS_HASHED_ROWS or size > _ALWAYS_HASHED_BYTES:
            return False
    return size <= _ALWAYS_HASHED_BYTES


class _Indexer:
    def __init__(self, columns: Mapping[str, Column], cache: Location, scratch: Path) -> None:
        self._roles, self._cache, self._scratch = sorted(columns), cache, scratch
        self._progress, self._scan_ids = Progress("Indexed", "rows"), itertools.count()

    def run(self, sources: list[SourceReader]) -> Summary:
        keys = [[self._key(source, part) for part in source.parts] for source in sources]
        identity = [_SUMMARY_FORMAT, keys, [[source.table, source.validation] for source in sources]]
        memo = self._cache / "summaries" / f"{digest(identity)[:32]}.json"
        if (known := content_store.read_memo(memo)) and (self._cache / INDEX_FOLDER / known["file"]).exists():
            return self._record_dependencies(Summary.load(known), sources, keys)

        file, contents, total_stats = self._scratch / "index.arrow", hashlib.sha256(), Tally()
        spans, shards, rows, cacheable = [], list[int](), 0, True
        with pa.ipc.new_file(str(file), schema(self._roles)) as writer:
            for source in sources:
                stats, first = Tally(), rows
                for part, scan in zip(source.parts, self._scans(source), strict=True):
                    start = rows
                    with pa.OSFile(str(scan.file)) as stream:
                        for batch in pa.ipc.open_stream(stream):
                            writer.write_batch(batch)
                            contents.update(batch_keys(batch, self._roles).tobytes())
                            rows += len(batch)
                    if scan.file.is_relative_to(self._scratch):
                        scan.file.unlink()
                    shards += range(start, rows, max(1, rows - start) if scan.cacheable else _TABLE_SHARD_ROWS)
                    stats.add(scan.stats)
                    cacheable &= scan.cacheable and part.stamp is not None
                source.roles.require_fields(stats)
                total_stats.add(stats)
                spans.append(SourceRange(source.table, first, rows, source.validation))
        summary = Summary(
            content_store.put_file(self._cache / INDEX_FOLDER, file),
            digest([contents.hexdigest(), spans]),
            rows=rows,
            spans=spans,
            shards=shards,
            shard_bytes=sum(part.size for source in sources for part in source.parts),
            unusable=total_stats.unusable,
            problems=total_stats.problems,
            filtered=total_stats.filtered,
            ignored=total_stats.ignored,
            ignored_files=total_stats.ignored_files,
            notes=_notes(sources, total_stats),
        )
        if cacheable:
            memo.write_json(asdict(summary))
        return self._record_dependencies(summary, sources, keys)

    def _record_dependencies(self, summary: Summary, sources: list[SourceReader], keys: list[list[str]]) -> Summary:
        """Record which cached scans and checksums this index used, so that `runner gc` keeps them."""
        parts = [part for source in sources for part in source.parts]
        used = {"shards": [*itertools.chain(*keys)], "digests": [_digests_folder(part) for part in parts]}
        if content_store.read_memo(file := self._cache / "sources" / f"{summary.file}.json") != used:
            with contextlib.suppress(OSError):
                file.write_json(used)
        return summary

    def _key(self, source: SourceReader, part: SourcePart) -> str:
        return digest([_SCAN_FORMAT, part.file.uri, part.stamp, source.roles.identity])[:32]

    def _scans(self, source: SourceReader) -> Iterator[_Scan]:
        with ThreadPoolExecutor(8) as pool:
            for start in range(0, len(source.parts), 32):
                yield from pool.map(lambda part: self._cached_scan(source, part), source.parts[start : start + 32])

    def _cached_scan(self, source: SourceReader, part: SourcePart) -> _Scan:
        """Return the part's cached scan, or else scan it and cache the result if possible."""
        folder = self._cache / "shards"
        memo, scratch = folder / f"{self._key(source, part)}.json", self._scratch / str(next(self._scan_ids))
        scratch.mkdir()
        if (
            part.stamp
            and (known := content_store.read_memo(memo))
            and (file := content_store.fetch(folder, known["file"], scratch))
        ):
            return _Scan(file, Tally(known["tally"]), cacheable=True)
        scan = self._scan(source, part, scratch / "rows.arrows")
        if scan.cacheable:
            name = content_store.put_file(folder, scan.file)
            memo.write_json({"file": name, "tally": vars(scan.stats)})
            scan.file = Path(folder.uri, name) if folder.is_local else scan.file
        return scan

    def _scan(self, source: SourceReader, part: SourcePart, file: Path) -> _Scan:
        stats, arrow_schema, cacheable = Tally(), schema(self._roles), part.stamp is not None
        digests = ChecksumCache(self._cache / "digests" / _digests_folder(part))
        rows = source.roles.rows(part, stats)
        with pa.ipc.new_stream(str(file), arrow_schema) as writer:
            while batch := list(itertools.islice(rows, _BATCH_ROWS)):
                standalone = [
                    entry.info for _, cells in batch for entry in _entries(cells) if isinstance(entry, StandaloneFile)
                ]
                known = digests.checksums(standalone) if source.roles.wanted.checksums else {}
                cacheable &= not standalone
                columns = zip(*(self._index_row(where, cells, known) for where, cells in batch), strict=True)
                writer.write_batch(pa.record_batch([*columns], arrow_schema))
                self._progress.add(len(batch))
        digests.save()
        # A missing file may exist by the next start, and a joined row depends on other shards.
        return _Scan(file, stats, cacheable and not stats.missing_files and JOINED_NOTE not in stats.noted)

    def _index_row(self, where: str, cells: dict[str, Any], digests: Mapping[Any, str]) -> tuple[Any, ...]:
        """Return a row's values for the index's columns: its cells as JSON, its label, and one digest for each role."""
        label, stored, role_digests = "", {}, []
        for role in self._roles:
            cell, values, contents = cells.get(role, ()), [], [role]
            for entry in cell if type(cell) in (list, tuple) else (cell,):
                if isinstance(entry, StandaloneFile):
                    checksum = digests.get(entry.info) or unhashed_digest(entry.name, entry.info.size)
                    entry = EmbeddedFile(entry.name, ["file", entry.info.uri], checksum)
                if isinstance(entry, JsonCell):
                    values.append({"json": entry.text})
                    contents.append(entry.text)
                    continue
                is_file = isinstance(entry, EmbeddedFile)
                label = label or (entry.name if is_file else "")
                values.append(entry._asdict() if is_file else entry)
                contents.append(entry.digest if is_file else entry)
            if values:
                stored[role] = values if isinstance(cell, list) else values[0]
            role_digests.append(hashlib.sha256("\0".join(contents).encode()).digest()[:16])
        return _to_json(stored), (label or where).encode(errors="replace").decode(), *role_digests


def _notes(sources: list[SourceReader], stats: Tally) -> list[str]:
    notes = [part.note for source in sources for part in source.parts if part.note]
    notes += [f"{pluralize(count, 'row')}: {note}." for note, count in stats.noted.items()]
    if not sources[0].roles.wanted.checksums:
        notes.append("Files are identified by name and size, without reading them (data.checksums).")
    return notes


def _digests_folder(part: SourcePart) -> str:
    return digest(part.file.uri)[:32]


def _entries(cells: dict[str, Any]) -> Iterator[Any]:
    for cell in cells.values():
        yield from cell if isinstance(cell, list) else (cell,)
