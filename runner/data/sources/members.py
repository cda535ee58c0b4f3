"""Samples that are files of one name with different extensions: in a folder, or in WebDataset's tar shards."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from runner.data.sources.paths import is_hidden
from runner.data.sources.records import MAX_JSON_BYTES, content_digest, json_record, plain, unhashed_digest
from runner.errors import UserError
from runner.media.files import MAX_FILE_BYTES, SUFFIXES
from runner.media.formats import may_hold, why_not
from runner.plugin import EmbeddedFile, ReadOptions, Record
from runner.storage import Location

MEDIA = frozenset(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
_TEXTS = ("txt", "text", "caption", "cls", "json")
_CAPTIONS = ("txt", "caption")
_REPEATED_FOLDER = re.compile(r"(?:^|/)(([1-9]\d{0,2})_[^/]*[^\W\d_][^/]*)/[^/]*$")
"""kohya's REPEATS_NAME. A year or a date is not taken for one."""


@dataclass
class SampleFiles:
    """A text member gives its text, under its extension. A JSON member gives its own fields."""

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

    def add_file(self, ending: str, file: EmbeddedFile | Location) -> None:
        alike = next((suffixes for suffixes in SUFFIXES.values() if ending in suffixes), (ending,))
        if ending not in SUFFIXES["array"] and any(
            isinstance(self.fields.get(s), EmbeddedFile | Location) for s in alike
        ):
            self.problem = "names several files of one kind. Rename one of them"
        self.fields[ending] = file


def _unusual_media(endings: Collection[str], wanted: ReadOptions) -> list[tuple[str, str]]:
    """(field, extension) of the files that stand in for each kind of which the sample has no usual file."""
    found = []
    for kind in wanted.kinds:
        if not any(plain(ending) in SUFFIXES[kind] for ending in endings):
            possible = [ending for ending in endings if plain(ending) not in _TEXTS and may_hold(kind, plain(ending))]
            # Of a.m4a and a.mp4, the first is the audio.
            likeliest = [ending for ending in possible if plain(ending) not in MEDIA] or possible
            found += [(SUFFIXES[kind][0], ending) for ending in likeliest]
    return found


def read_captioned(paths: Sequence[str], folder: Location, wanted: ReadOptions) -> Iterator[Record]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        stem, _, ending = path.rpartition(".")
        groups.setdefault(stem, []).append(ending)
    repeatable = wanted.folder_repeats and not {"image", "video"}.isdisjoint(wanted.kinds)
    for stem, endings in groups.items():
        files = [(plain(ending), ending) for ending in endings if plain(ending) in wanted.files]
        captioned = any(plain(ending) in (*_CAPTIONS, "json") for ending in endings)
        if stem and (captioned or (wanted.optional_text and MEDIA.isdisjoint(map(plain, endings)))):
            files += _unusual_media(endings, wanted)
        if not files:
            yield from _unused(stem, endings, wanted) if stem and wanted.kinds else ()
            continue
        sample = SampleFiles({"key": stem})
        for ending in endings:
            if plain(ending) in _TEXTS:
                sample.add_text(plain(ending), partial((folder / f"{stem}.{ending}").read, most=MAX_JSON_BYTES + 1))
        for name, ending in files:
            if name not in _TEXTS:
                sample.add_file(name, folder / f"{stem}.{ending}")
        record = Record(stem, sample.fields, sample.problem)
        if repeatable and (match := _REPEATED_FOLDER.search(stem)) and int(match[2]) > 1:
            note = f"are in {match[1]}/, so each comes {match[2]} times an epoch ({wanted.table}.folder_repeats)"
            record = record._replace(repeats=int(match[2]), note=note)
        yield record


def _unused(stem: str, endings: Sequence[str], wanted: ReadOptions) -> Iterator[Record]:
    """Reports the media and captions of a name that makes no row."""
    captions = [ending for ending in endings if plain(ending) in _CAPTIONS]
    captioned = bool(captions) or "json" in map(plain, endings)
    others = [ending for ending in endings if plain(ending) not in _TEXTS]
    for ending in others:
        if any(may_hold(kind, plain(ending)) for kind in wanted.kinds) and not captioned:
            yield Record(f"{stem}.{ending}", {}, "has no caption", ignored=True)
        elif captioned or (wanted.optional_text and plain(ending) in MEDIA):
            yield Record(f"{stem}.{ending}", {}, why_not(plain(ending), wanted.kinds), ignored=True)
    if captions and not others:
        yield Record(f"{stem}.{captions[0]}", {}, "has no media file of the same name", ignored=True)


def read_uncaptioned(paths: Sequence[str], folder: Location, wanted: ReadOptions) -> Iterator[Record]:
    if not wanted.optional_text:
        raise UserError(
            f"{folder} holds no captions. A folder of media needs a metadata.csv, or a .txt beside each file, "
            f"or one caption for all in {wanted.table}.caption."
        )
    return read_captioned(paths, folder, wanted)


_Members = dict[str, bytes | EmbeddedFile | None]
"""By extension: a text's bytes, a file, or None for one that is past the limits."""


def read_tar(file: Location, wanted: ReadOptions) -> Iterator[Record]:
    """One pass from start to end, which skips the media unless they are hashed. A sample's members may be apart."""
    groups: dict[str, _Members] = {}
    twice = set()
    try:
        with (
            file.open() as stream,
            tarfile.open(fileobj=stream, mode="r|" if wanted.checksums else "r:", bufsize=1 << 16) as archive,
        ):
            for member in archive:
                folder, slash, name = member.name.removeprefix("./").rpartition("/")
                stem, _, ending = name.partition(".")
                key, ending = folder + slash + stem, plain(ending)
                if member.isreg() and ending not in ("", "md") and not is_hidden(folder + slash + name):
                    members = groups.setdefault(key, {})
                    if isinstance(members.get(ending), EmbeddedFile) and ending not in SUFFIXES["array"]:
                        twice.add(key)
                    members[ending] = _member(ending, archive, member, file, wanted)
            size = stream.seek(0, 2)
    except tarfile.TarError as error:
        hint = "A compressed one cannot be read in parts, so unpack it to a plain .tar."
        raise UserError(f"{file} is no valid tar file ({error}). {hint}") from None
    if archive.offset + tarfile.BLOCKSIZE > size:
        raise UserError(f"{file} is cut short: it has no end mark.")
    for first, group in groups.items():
        for key, members in _split_dotted(first, group, wanted).items():
            sample = _sample(key, members, wanted)
            problem = "names several files of one kind. Rename one of them" if first in twice else sample.problem
            yield Record(f"{file.name}: {key}", sample.fields, problem)


def _is_wanted(ending: str, wanted: ReadOptions) -> bool:
    return ending in wanted.files or any(may_hold(kind, ending) for kind in wanted.kinds)


def _member(ending: str, archive: Any, member: tarfile.TarInfo, file: Location, wanted: ReadOptions) -> Any:
    name, last = member.name.removeprefix("./"), ending.rpartition(".")[2]
    if member.size > MAX_FILE_BYTES or member.issparse():
        return None
    if last in _TEXTS:
        return archive.extractfile(member).read(MAX_JSON_BYTES + 1)
    digest = ""
    if ending in wanted.files or _is_wanted(last, wanted):
        hashed = wanted.checksums
        digest = content_digest(archive.extractfile(member).read()) if hashed else unhashed_digest(name, member.size)
    return EmbeddedFile(name, ["range", file.uri, member.offset_data, member.size], digest)


def _split_dotted(key: str, members: _Members, wanted: ReadOptions) -> dict[str, _Members]:
    """WebDataset ends a sample's name at the first dot. But a.1.png with a.1.txt is a sample, as in a folder."""
    if not wanted.kinds or not any("." in ending for ending in members):
        return {key: members}
    by_middle: dict[str, _Members] = {"": {}}
    for ending, member in members.items():
        middle, _, last = ("", "", ending) if ending in wanted.names else ending.rpartition(".")
        by_middle.setdefault(middle, {})[last] = member
    samples = {key: by_middle.pop("")}
    has_media = any(_is_wanted(ending, wanted) for ending in samples[key])
    for middle, own in by_middle.items():
        captioned = any(last in _TEXTS for last in own)
        if any(_is_wanted(last, wanted) for last in own) and (captioned or not has_media):
            samples[f"{key}.{middle}"] = own
        else:
            samples[key] |= {f"{middle}.{last}": member for last, member in own.items()}
    return {name: own for name, own in samples.items() if own}


def _sample(key: str, members: _Members, wanted: ReadOptions) -> SampleFiles:
    sample = SampleFiles({"key": key})
    for ending, member in members.items():
        if member is None:
            sample.problem = f"has a .{ending} that is sparse or larger than {MAX_FILE_BYTES >> 30} GiB"
        elif isinstance(member, bytes):
            sample.add_text(ending, partial(bytes, member))
        else:
            sample.add_file(ending, member)
    files = {ending: member for ending, member in members.items() if isinstance(member, EmbeddedFile)}
    if wanted.kinds and files and wanted.files.isdisjoint(sample.fields):
        for name, ending in (unusual := _unusual_media(files, wanted)):
            sample.add_file(name, files[ending])
        if not (unusual or sample.problem):
            ending = next(iter(files))
            sample.problem = f"has a .{ending} file, which {why_not(ending, wanted.kinds)}"
    return sample
