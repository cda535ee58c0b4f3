"""Samples that are files of one name with different endings: in a folder, or in WebDataset's tar shards."""

from __future__ import annotations

import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from runner.data.sources.paths import is_hidden
from runner.data.sources.records import (
    MAX_FILE_BYTES,
    MAX_JSON_BYTES,
    SUFFIXES,
    Embedded,
    Record,
    Wanted,
    content_digest,
    json_record,
    plain,
)
from runner.errors import UserError
from runner.storage import Location

MEDIA = frozenset(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
_TEXTS = ("txt", "text", "caption", "cls", "json")


@dataclass
class _Sample:
    """A text member gives its text, under its ending. A JSON member gives its own fields."""

    fields: dict[str, Any] = field(default_factory=dict)
    problem: str = ""

    def add_text(self, ending: str, read: Callable[[], bytes]) -> None:
        if ending.endswith("json"):
            record = json_record("", read())
            self.fields = {**record.fields, **self.fields}
            self.problem += record.problem and f"has a .{ending} that {record.problem}"
            return
        try:
            self.fields[ending] = read().decode("utf-8-sig")
        except UnicodeDecodeError:
            self.problem = f"has a .{ending} that is not UTF-8 text. Save it as that"

    def add_file(self, ending: str, file: Embedded | Location) -> None:
        alike = next((suffixes for suffixes in SUFFIXES.values() if ending in suffixes), (ending,))
        if ending not in SUFFIXES["array"] and any(isinstance(self.fields.get(s), Embedded | Location) for s in alike):
            self.problem = "names several files of one kind. Rename one of them"
        self.fields[ending] = file


def read_captioned(paths: Sequence[str], folder: Location, wanted: Wanted) -> Iterator[Record]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        stem, _, ending = path.rpartition(".")
        groups.setdefault(stem, []).append(ending)
    for stem, endings in groups.items():
        if any(plain(ending) in wanted.files for ending in endings):
            sample = _Sample({"key": stem})
            for ending in endings:
                file = folder / f"{stem}.{ending}"
                if plain(ending) in _TEXTS:
                    sample.add_text(plain(ending), partial(file.read, most=MAX_JSON_BYTES + 1))
                elif plain(ending) in wanted.files:
                    sample.add_file(plain(ending), file)
            yield Record(stem, sample.fields, sample.problem)


def read_tar(file: Location, wanted: Wanted) -> Iterator[Record]:
    """One pass from start to end. A sample's members need not be neighbours."""
    samples: dict[str, _Sample] = {}
    try:
        with file.open() as stream, tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
            for member in archive:
                folder, slash, name = member.name.removeprefix("./").rpartition("/")
                stem, _, ending = name.partition(".")
                key, ending = folder + slash + stem, plain(ending)
                if member.isreg() and ending not in ("", "md") and not is_hidden(folder + slash + name):
                    _add_member(samples.setdefault(key, _Sample({"key": key})), ending, archive, member, file, wanted)
            whole = archive.offset + tarfile.BLOCKSIZE <= file.fs.size(file.uri)
    except tarfile.TarError as error:
        hint = "A compressed one cannot be read in parts, so unpack it to a plain .tar."
        raise UserError(f"{file} is no sound tar file ({error}). {hint}") from None
    if not whole:
        raise UserError(f"{file} is cut short: it has no end mark.")
    for key, sample in samples.items():
        yield Record(f"{file.name}: {key}", sample.fields, sample.problem)


def _add_member(
    sample: _Sample, ending: str, archive: Any, member: tarfile.TarInfo, file: Location, wanted: Wanted
) -> None:
    if member.size > MAX_FILE_BYTES or member.issparse():
        sample.problem = f"has a .{ending} that is sparse or larger than {MAX_FILE_BYTES >> 30} GiB"
    elif ending.rpartition(".")[2] in _TEXTS:
        sample.add_text(ending, partial(archive.extractfile(member).read, MAX_JSON_BYTES + 1))
    else:
        place = ["range", file.uri, member.offset_data, member.size]
        digest = content_digest(archive.extractfile(member).read()) if ending in wanted.files else ""
        sample.add_file(ending, Embedded(member.name.removeprefix("./"), place, digest))
