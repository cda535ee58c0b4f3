"""Reads the speech corpora LJSpeech, LibriTTS and Common Voice in the layouts in which they are published."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from runner.data.sources.members import SampleFiles
from runner.data.sources.records import MAX_JSON_BYTES
from runner.plugin import ReadOptions, Record, SourcePart
from runner.storage import Location

LJSPEECH_HEADER = ["id", "original_text", "normalized_text"]
COMMON_VOICE_TABLES = ("train.tsv", "validated.tsv")
"""The tables to train on, in order of preference. The other tables overlap with these, or list no clips."""
_LIBRITTS_TEXTS = {".normalized.txt": "text", ".original.txt": "original_text"}
_LIBRITTS_SUBSET = re.compile(r"(?:^|/)((train|dev|test)-(?:clean|other)(?:-\d+)?)/")


def is_ljspeech(folder: Location, rows: Sequence[Sequence[str]]) -> bool:
    """Whether a table's first rows are ID|text or ID|text|normalized text, with the audio in wavs/ID.wav."""
    # A text resembles its normalized form. That tells this layout from ID|speaker|text.
    similar = [
        len(cells) == 2 or (len(cells) == 3 and (not cells[2] or _similarity(cells[1][:200], cells[2][:200]) > 0.5))
        for cells in rows
    ]
    return 2 * sum(similar) > len(rows) and any(_wav(folder, cells[0]).exists() for cells in rows[:3])


def _similarity(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first.lower(), second.lower(), autojunk=False).ratio()


def _wav(folder: Location, name: str) -> Location:
    return folder / f"wavs/{name.strip()}.wav"


def ljspeech_fields(folder: Location, cells: Mapping[str, str]) -> dict[str, Any]:
    """Add the standard `file_name` and `text` fields to a row of LJSpeech's table."""
    text = cells.get("normalized_text") or cells.get("original_text", "")
    return {**cells, "file_name": _wav(folder, cells["id"]), "text": text}


def is_common_voice(header: Sequence[str]) -> bool:
    return {"client_id", "path", "sentence"} <= set(header)


def common_voice_fields(folder: Location, cells: Mapping[str, str]) -> dict[str, Any]:
    """Add the standard `file_name`, `text` and `speaker` fields to a row of a Common Voice table."""
    clip = cells.get("path") and folder / f"clips/{cells['path'].strip()}"
    return {"file_name": clip, "text": cells.get("sentence", ""), "speaker": cells.get("client_id", ""), **cells}


def libritts_parts(folder: Location, paths: Sequence[str], *, chosen: bool) -> list[SourcePart]:
    """Return the folder as one part if it holds LibriTTS, and otherwise no parts.

    If it has both training and other subsets, only the training ones are used, unless the paths were `chosen` with
    `data.files`.
    """
    if not any(path.endswith(".normalized.txt") for path in paths):
        return []
    subsets = {match[1]: match[2] for path in paths if (match := _LIBRITTS_SUBSET.search(path))}
    others, note = sorted(name for name, use in subsets.items() if use != "train"), ""
    if others and len(others) < len(subsets) and not chosen:
        paths = [path for path in paths if not (match := _LIBRITTS_SUBSET.search(path)) or match[2] == "train"]
        note = f'LibriTTS: {", ".join(others)} left out of training. To take all subsets, set data.files = "*".'
    return [SourcePart(folder, partial(_read_libritts, paths), folder=folder, note=note)]


def _read_libritts(paths: Sequence[str], folder: Location, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each SPEAKER/CHAPTER/SPEAKER_CHAPTER_N_M.wav, with the two transcripts beside it."""
    present = set(paths)
    for path in paths:
        if path.endswith(".normalized.txt") and f"{path.removesuffix('.normalized.txt')}.wav" not in present:
            yield Record(path, {}, "has no .wav of the same name", ignored=True)
        elif path.endswith(".wav"):
            stem = path.removesuffix(".wav")
            speaker = stem.rpartition("/")[2].partition("_")[0]
            sample = SampleFiles({"key": stem, "speaker": speaker, "wav": folder / path})
            for suffix, name in _LIBRITTS_TEXTS.items():
                if name in options.names and stem + suffix in present:
                    sample.add_text(name, partial((folder / (stem + suffix)).read, most=MAX_JSON_BYTES + 1))
            yield Record(stem, sample.fields, sample.problem)
