"""Builds the index: reads every source in batches, hashes the contents, and keeps the result in the store's cache."""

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
from runner.data.cache.digests import Digests
from runner.data.index import Span, Summary, batch_keys, schema
from runner.data.progress import Progress
from runner.data.sources.file_cells import Loose
from runner.data.sources.reading import Reading, readings, require_few_unusable, unused_files
from runner.data.sources.records import unhashed_digest
from runner.data.sources.roles import JOINED
from runner.data.sources.tally import Tally
from runner.data.sources.text_cells import Json
from runner.plugin import Column, DataSource, EmbeddedFile, SourcePart
from runner.storage import Location, digest

FORMAT = 1
FOLDER = "index"
_BATCH_ROWS = 16384
_TABLE_SHARD_ROWS = 1024
_SUMMARY_FORMAT = 2
_ALWAYS_HASHED_ROWS, _ALWAYS_HASHED_BYTES = 10_000, 1 << 30
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class _Scan:
    file: Path
    tally: Tally
    settled: bool
    """Whether its rows depend on nothing but its shard."""


def build_index(spec: DataSource, columns: Mapping[str, Column], cache: Location, *, strict: bool = True) -> Summary:
    """Unless `strict`, too many unusable rows are left for the caller to report."""
    sources = readings(spec, columns)
    if spec.cache is False and not (_is_small(sources) if spec.checksums == "auto" else spec.checksums):
        sources = [source._replace(roles=source.roles.without_checksums()) for source in sources]
    with tempfile.TemporaryDirectory(prefix="runner-index-") as scratch:
        summary = _Indexer(columns, cache, Path(scratch)).run(sources)
    if strict or not summary.rows:
        found = (summary.rows, summary.unusable, summary.problems, summary.filtered)
        require_few_unusable(spec, *found, unused=unused_files(summary.ignored_files, summary.ignored, columns))
    return summary


def _is_small(sources: list[Reading]) -> bool:
    """Whether hashing all files takes only seconds. This stops looking as soon as it does not."""
    parts = [(source.roles, part) for source in sources for part in source.parts]
    size, rows = sum(part.size for _, part in parts), 0
    for _, cells in (row for roles, part in parts if not part.stamp for row in roles.rows(part, Tally())):
        rows, size = rows + 1, size + sum(entry.found.size for entry in _entries(cells) if isinstance(entry, Loose))
        if rows > _ALWAYS_HASHED_ROWS or size > _ALWAYS_HASHED_BYTES:
            return False
    return size <= _ALWAYS_HASHED_BYTES


class _Indexer:
    def __init__(self, columns: Mapping[str, Column], cache: Location, scratch: Path) -> None:
        self._roles, self._cache, self._scratch = sorted(columns), cache, scratch
        self._progress, self._numbers = Progress("Indexed", "rows"), itertools.count()

    def run(self, sources: list[Reading]) -> Summary:
        keys = [[self._key(source, part) for part in source.parts] for source in sources]
        identity = [_SUMMARY_FORMAT, keys, [[source.table, source.validation] for source in sources]]
        memo = self._cache / "summaries" / f"{digest(identity)[:32]}.json"
        if (known := content_store.remembered(memo)) and (self._cache / FOLDER / known["file"]).exists():
            return self._with_sources_recorded(Summary.load(known), sources, keys)

        file, contents, whole = self._scratch / "index.arrow", hashlib.sha256(), Tally()
        spans, shards, rows, settled = [], list[int](), 0, True
        with pa.ipc.new_file(str(file), schema(self._roles)) as writer:
            for source in sources:
                tally, first = Tally(), rows
                for part, scan in zip(source.parts, self._scans(source), strict=True):
                    start = rows
                    with pa.OSFile(str(scan.file)) as stream:
                        for batch in pa.ipc.open_stream(stream):
                            writer.write_batch(batch)
                            contents.update(batch_keys(batch, self._roles).tobytes())
                            rows += len(batch)
                    if scan.file.is_relative_to(self._scratch):
                        scan.file.unlink()
                    shards += range(start, rows, max(1, rows - start) if scan.settled else _TABLE_SHARD_ROWS)
                    tally.add(scan.tally)
                    settled &= scan.settled and part.stamp is not None
                source.roles.require_fields(tally)
                whole.add(tally)
                spans.append(Span(source.table, first, rows, source.validation))
        summary = Summary(
            content_store.put_file(self._cache / FOLDER, file),
            digest([contents.hexdigest(), spans]),
            rows=rows,
            spans=spans,
            shards=shards,
            shard_bytes=sum(part.size for source in sources for part in source.parts),
            unusable=whole.unusable,
            problems=whole.problems,
            filtered=whole.filtered,
            ignored=whole.ignored,
            ignored_files=whole.ignored_files,
            notes=_notes(sources, whole),
        )
        if settled:
            memo.write_json(asdict(summary))
        return self._with_sources_recorded(summary, sources, keys)

    def _with_sources_recorded(self, summary: Summary, sources: list[Reading], keys: list[list[str]]) -> Summary:
        """Tells `runner gc` which scans and digests spare this index's data from being read again."""
        parts = [part for source in sources for part in source.parts]
        used = {"shards": [*itertools.chain(*keys)], "digests": [_digests_folder(part) for part in parts]}
        if content_store.remembered(file := self._cache / "sources" / f"{summary.file}.json") != used:
            with contextlib.suppress(OSError):
                file.write_json(used)
        return summary

    def _key(self, source: Reading, part: SourcePart) -> str:
        return digest([FORMAT, part.file.uri, part.stamp, source.roles.identity])[:32]

    def _scans(self, source: Reading) -> Iterator[_Scan]:
        with ThreadPoolExecutor(8) as pool:
            for start in range(0, len(source.parts), 32):
                yield from pool.map(lambda part: self._scan_once(source, part), source.parts[start : start + 32])

    def _scan_once(self, source: Reading, part: SourcePart) -> _Scan:
        folder = self._cache / "shards"
        memo, own = folder / f"{self._key(source, part)}.json", self._scratch / str(next(self._numbers))
        own.mkdir()
        if (
            part.stamp
            and (known := content_store.remembered(memo))
            and (file := content_store.fetch(folder, known["file"], own))
        ):
            return _Scan(file, Tally(known["tally"]), settled=True)
        scan = self._scan(source, part, own / "rows.arrows")
        if scan.settled:
            name = content_store.put_file(folder, scan.file)
            memo.write_json({"file": name, "tally": vars(scan.tally)})
            scan.file = Path(folder.uri, name) if folder.is_local else scan.file
        return scan

    def _scan(self, source: Reading, part: SourcePart, file: Path) -> _Scan:
        tally, layout, settled = Tally(), schema(self._roles), part.stamp is not None
        digests = Digests(self._cache / "digests" / _digests_folder(part))
        rows = source.roles.rows(part, tally)
        with pa.ipc.new_stream(str(file), layout) as writer:
            while batch := list(itertools.islice(rows, _BATCH_ROWS)):
                loose = [entry.found for _, cells in batch for entry in _entries(cells) if isinstance(entry, Loose)]
                known = digests.of(loose) if source.roles.wanted.checksums else {}
                settled &= not loose
                columns = zip(*(self._stored(where, cells, known) for where, cells in batch), strict=True)
                writer.write_batch(pa.record_batch([*columns], layout))
                self._progress.add(len(batch))
        digests.save()
        # A file that is missing now may be there next time, and a joined row depends on other shards.
        return _Scan(file, tally, settled and not tally.missing_files and JOINED not in tally.noted)

    def _stored(self, where: str, cells: dict[str, Any], digests: Mapping[Any, str]) -> tuple[Any, ...]:
        label, stored, sums = "", {}, []
        for role in self._roles:
            cell, kept, contents = cells.get(role, ()), [], [role]
            for entry in cell if type(cell) in (list, tuple) else (cell,):
                if isinstance(entry, Loose):
                    own = digests.get(entry.found) or unhashed_digest(entry.name, entry.found.size)
                    entry = EmbeddedFile(entry.name, ["file", entry.found.uri], own)
                if isinstance(entry, Json):
                    kept.append({"json": entry.text})
                    contents.append(entry.text)
                    continue
                is_file = isinstance(entry, EmbeddedFile)
                label = label or (entry.name if is_file else "")
                kept.append(entry._asdict() if is_file else entry)
                contents.append(entry.digest if is_file else entry)
            if kept:
                stored[role] = kept if isinstance(cell, list) else kept[0]
            sums.append(hashlib.sha256("\0".join(contents).encode()).digest()[:16])
        return _encode(stored), (label or where).encode(errors="replace").decode(), *sums


def _notes(sources: list[Reading], tally: Tally) -> list[str]:
    notes = [part.note for source in sources for part in source.parts if part.note]
    notes += [f"{count} rows {note}." for note, count in tally.noted.items()]
    if not sources[0].roles.wanted.checksums:
        notes.append("Files are identified by name and size, without reading them (data.checksums).")
    return notes


def _digests_folder(part: SourcePart) -> str:
    return digest(part.file.uri)[:32]


def _entries(cells: dict[str, Any]) -> Iterator[Any]:
    for cell in cells.values():
        yield from cell if isinstance(cell, list) else (cell,)
