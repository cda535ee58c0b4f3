"""Reads samples that consist of files with the same stem and different extensions, in a folder or a WebDataset tar."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from runner.data.sources.paths import is_hidden
from runner.data.sources.records import MAX_JSON_BYTES, content_digest, json_record, normalize_name, unhashed_digest
from runner.errors import UserError
from runner.media.files import MAX_FILE_BYTES, SUFFIXES
from runner.media.formats import may_hold, why_not
from runner.plugin import EmbeddedFile, ReadOptions, Record
from runner.storage import Location

MEDIA_SUFFIXES = frozenset(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
_TEXT_SUFFIXES = ("txt", "text", "caption", "cls", "json")
_CAPTION_SUFFIXES = ("txt", "caption")
_REPEATED_FOLDER = re.compile(r"(?:^|/)(([1-9]\d{0,2})_[^/]*[^\W\d_][^/]*)/[^/]*$")
"""Matches kohya's REPEATS_NAME folders, but not names that begin with a year or a date."""


@dataclass
class SampleFiles:
    """Collects the files of one sample into a record's fields.

    A text or media file becomes the field that is named after its extension. A JSON file adds its own fields.
    """

    fields: dict[str, Any] = field(default_factory=dict)
    problem: str = ""

    def add_text(self, suffix: str, read: Callable[[], bytes]) -> None:
        if suffix.endswith("json"):
            record = json_record("", read())
            self.fields = {**record.fields, **self.fields}
            self.problem += record.problem and f"has a .{suffix} that {record.problem}"
            return
        try:
            self.fields[suffix] = read().decode("utf-8-sig")
        except UnicodeDecodeError:
            self.problem = f"has a .{suffix} that is not UTF-8 text. Save it as UTF-8"

    def add_file(self, suffix: str, file: EmbeddedFile | Location) -> None:
        same_kind = next((suffixes for suffixes in SUFFIXES.values() if suffix in suffixes), (suffix,))
        if suffix not in SUFFIXES["array"] and any(
            isinstance(self.fields.get(s), EmbeddedFile | Location) for s in same_kind
        ):
            self.problem = "names several files of one kind. Rename one of them"
        self.fields[suffix] = file


def _unusual_media(suffixes: Collection[str], options: ReadOptions) -> list[tuple[str, str]]:
    """Find files in less common formats, for each kind of media that the sample lacks in a common one.

    Returns (field, extension) pairs, where the field is the kind's first common extension.
    """
    found = []
    for kind in options.kinds:
        if not any(normalize_name(suffix) in SUFFIXES[kind] for suffix in suffixes):
            possible = [
                suffix
                for suffix in suffixes
                if normalize_name(suffix) not in _TEXT_SUFFIXES and may_hold(kind, normalize_name(suffix))
            ]
            # Given a.m4a and a.mp4, prefer the first as the audio, since .mp4 is a common video extension.
            preferred = [suffix for suffix in possible if normalize_name(suffix) not in MEDIA_SUFFIXES] or possible
            found += [(SUFFIXES[kind][0], suffix) for suffix in preferred]
    return found


def read_captioned(paths: Sequence[str], folder: Location, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each stem in a folder of media files with caption files beside them."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        stem, _, suffix = path.rpartition(".")
        groups.setdefault(stem, []).append(suffix)
    repeatable = options.folder_repeats and not {"image", "video"}.isdisjoint(options.kinds)
    for stem, suffixes in groups.items():
        files = [(normalize_name(suffix), suffix) for suffix in suffixes if normalize_name(suffix) in options.files]
        captioned = any(normalize_name(suffix) in (*_CAPTION_SUFFIXES, "json") for suffix in suffixes)
        if stem and (captioned or (options.optional_text and MEDIA_SUFFIXES.isdisjoint(map(normalize_name, suffixes)))):
            files += _unusual_media(suffixes, options)
        if not files:
            yield from _unused(stem, suffixes, options) if stem and options.kinds else ()
            continue
        sample = SampleFiles({"key": stem})
        for suffix in suffixes:
            if normalize_name(suffix) in _TEXT_SUFFIXES:
                sample.add_text(
                    normalize_name(suffix), partial((folder / f"{stem}.{suffix}").read, most=MAX_JSON_BYTES + 1)
                )
        for name, suffix in files:
            if name not in _TEXT_SUFFIXES:
                sample.add_file(name, folder / f"{stem}.{suffix}")
        record = Record(stem, sample.fields, sample.problem)
        if repeatable and (match := _REPEATED_FOLDER.search(stem)) and int(match[2]) > 1:
            note = f"in {match[1]}/, so repeated {match[2]} times per epoch ({options.table}.folder_repeats)"
            record = record._replace(repeats=int(match[2]), note=note)
        yield record


def _unused(stem: str, suffixes: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    """Yield an ignored record, with the reason, for the media and caption files of a stem that gives no row."""
    captions = [suffix for suffix in suffixes if normalize_name(suffix) in _CAPTION_SUFFIXES]
    captioned = bool(captions) or "json" in map(normalize_name, suffixes)
    others = [suffix for suffix in suffixes if normalize_name(suffix) not in _TEXT_SUFFIXES]
    for suffix in others:
        if any(may_hold(kind, normalize_name(suffix)) for kind in options.kinds) and not captioned:
            yield Record(f"{stem}.{suffix}", {}, "has no caption", ignored=True)
        elif captioned or (options.optional_text and normalize_name(suffix) in MEDIA_SUFFIXES):
            yield Record(f"{stem}.{suffix}", {}, why_not(normalize_name(suffix), options.kinds), ignored=True)
    if captions and not others:
        yield Record(f"{stem}.{captions[0]}", {}, "has no media file of the same name", ignored=True)


def read_uncaptioned(paths: Sequence[str], folder: Location, options: ReadOptions) -> Iterator[Record]:
    """Read a folder of media without captions, which is an error if the model needs text."""
    if not options.optional_text:
        raise UserError(
            f"{folder} holds no captions. A folder of media needs a metadata.csv, or a .txt beside each file, "
            f"or one caption for all in {options.table}.caption."
        )
    return read_captioned(paths, folder, options)


_Members = dict[str, bytes | EmbeddedFile | None]
"""A sample's tar members by extension: the bytes of a text, a media file, or None if it is sparse or too large."""


def read_tar(file: Location, options: ReadOptions) -> Iterator[Record]:
    """Read a tar shard in one pass, skipping over the media unless checksums are on.

    The members of a sample need not be adjacent.
    """
    groups: dict[str, _Members] = {}
    duplicated = set()
    try:
        with (
            file.open() as stream,
            tarfile.open(fileobj=stream, mode="r|" if options.checksums else "r:", bufsize=1 << 16) as archive,
        ):
            for member in archive:
                folder, slash, name = member.name.removeprefix("./").rpartition("/")
                stem, _, suffix = name.partition(".")
                key, suffix = folder + slash + stem, normalize_name(suffix)
                if member.isreg() and suffix not in ("", "md") and not is_hidden(folder + slash + name):
                    members = groups.setdefault(key, {})
                    if isinstance(members.get(suffix), EmbeddedFile) and suffix not in SUFFIXES["array"]:
                        duplicated.add(key)
                    members[suffix] = _member(suffix, archive, member, file, options)
            size = stream.seek(0, 2)
    except tarfile.TarError as error:
        hint = "A compressed archive does not allow random access, so unpack it to a plain .tar."
        raise UserError(f"{file} is not a valid tar file ({error}). {hint}") from None
    if archive.offset + tarfile.BLOCKSIZE > size:
        raise UserError(f"{file} is truncated: it has no end-of-archive marker.")
    for first, group in groups.items():
        for key, members in _split_dotted(first, group, options).items():
            sample = _sample(key, members, options)
            problem = "names several files of one kind. Rename one of them" if first in duplicated else sample.problem
            yield Record(f"{file.name}: {key}", sample.fields, problem)


def _is_wanted(suffix: str, options: ReadOptions) -> bool:
    return suffix in options.files or any(may_hold(kind, suffix) for kind in options.kinds)


def _member(suffix: str, archive: Any, member: tarfile.TarInfo, file: Location, options: ReadOptions) -> Any:
    name, last = member.name.removeprefix("./"), suffix.rpartition(".")[2]
    if member.size > MAX_FILE_BYTES or member.issparse():
        return None
    if last in _TEXT_SUFFIXES:
        return archive.extractfile(member).read(MAX_JSON_BYTES + 1)
    digest = ""
    if suffix in options.files or _is_wanted(last, options):
        hashed = options.checksums
        digest = content_digest(archive.extractfile(member).read()) if hashed else unhashed_digest(name, member.size)
    return EmbeddedFile(name, ["range", file.uri, member.offset_data, member.size], digest)


def _split_dotted(key: str, members: _Members, options: ReadOptions) -> dict[str, _Members]:
    """Split a group of members into samples whose names contain dots.

    WebDataset ends a sample's key at the first dot. But a.1.png with a.1.txt is a sample of its own, as it is in a
    folder.
    """
    if not options.kinds or not any("." in suffix for suffix in members):
        return {key: members}
    by_middle: dict[str, _Members] = {"": {}}
    for suffix, member in members.items():
        middle, _, last = ("", "", suffix) if suffix in options.names else suffix.rpartition(".")
        by_middle.setdefault(middle, {})[last] = member
    samples = {key: by_middle.pop("")}
    has_media = any(_is_wanted(suffix, options) for suffix in samples[key])
    for middle, files in by_middle.items():
        captioned = any(last in _TEXT_SUFFIXES for last in files)
        if any(_is_wanted(last, options) for last in files) and (captioned or not has_media):
            samples[f"{key}.{middle}"] = files
        else:
            samples[key] |= {f"{middle}.{last}": member for last, member in files.items()}
    return {name: files for name, files in samples.items() if files}


def _sample(key: str, members: _Members, options: ReadOptions) -> SampleFiles:
    sample = SampleFiles({"key": key})
    for suffix, member in members.items():
        if member is None:
            sample.problem = f"has a .{suffix} that is sparse or larger than {MAX_FILE_BYTES >> 30} GiB"
        elif isinstance(member, bytes):
            sample.add_text(suffix, partial(bytes, member))
        else:
            sample.add_file(suffix, member)
    files = {suffix: member for suffix, member in members.items() if isinstance(member, EmbeddedFile)}
    if options.kinds and files and options.files.isdisjoint(sample.fields):
        for name, suffix in (unusual := _unusual_media(files, options)):
            sample.add_file(name, files[suffix])
        if not (unusual or sample.problem):
            suffix = next(iter(files))
            sample.problem = f"has a .{suffix} file, which {why_not(suffix, options.kinds)}"
    return sample
