"""The layouts in which LJSpeech, LibriTTS and Common Voice are published."""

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
"""In order of preference. The other tables overlap with these, or list no clips."""
_LIBRITTS_TEXTS = {".normalized.txt": "text", ".original.txt": "original_text"}
_LIBRITTS_SUBSET = re.compile(r"(?:^|/)((train|dev|test)-(?:clean|other)(?:-\d+)?)/")


def is_ljspeech(folder: Location, rows: Sequence[Sequence[str]]) -> bool:
    """Whether these first rows are ID|text or ID|text|normalized text, with the audio in wavs/ID.wav."""
    # In ID|speaker|text the last two cells are unlike.
    alike = [
        len(cells) == 2 or (len(cells) == 3 and (not cells[2] or _ratio(cells[1][:200], cells[2][:200]) > 0.5))
        for cells in rows
    ]
    return 2 * sum(alike) > len(rows) and any(_wav(folder, cells[0]).exists() for cells in rows[:3])


def _ratio(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first.lower(), second.lower(), autojunk=False).ratio()


def _wav(folder: Location, name: str) -> Location:
    return folder / f"wavs/{name.strip()}.wav"


def ljspeech_fields(folder: Location, cells: Mapping[str, str]) -> dict[str, Any]:
    text = cells.get("normalized_text") or cells.get("original_text", "")
    return {**cells, "file_name": _wav(folder, cells["id"]), "text": text}


def is_common_voice(header: Sequence[str]) -> bool:
    return {"client_id", "path", "sentence"} <= set(header)


def common_voice_fields(folder: Location, cells: Mapping[str, str]) -> dict[str, Any]:
    clip = cells.get("path") and folder / f"clips/{cells['path'].strip()}"
    return {"file_name": clip, "text": cells.get("sentence", ""), "speaker": cells.get("client_id", ""), **cells}


def libritts_parts(folder: Location, paths: Sequence[str], *, chosen: bool) -> list[SourcePart]:
    """Of several subsets only those for training are taken, unless `data.files` has chosen the paths."""
    if not any(path.endswith(".normalized.txt") for path in paths):
        return []
    subsets = {match[1]: match[2] for path in paths if (match := _LIBRITTS_SUBSET.search(path))}
    others, note = sorted(name for name, use in subsets.items() if use != "train"), ""
    if others and len(others) < len(subsets) and not chosen:
        paths = [path for path in paths if not (match := _LIBRITTS_SUBSET.search(path)) or match[2] == "train"]
        note = f'LibriTTS: {", ".join(others)} left out of training. To take all subsets, set data.files = "*".'
    return [SourcePart(folder, partial(_read_libritts, paths), folder=folder, note=note)]


def _read_libritts(paths: Sequence[str], folder: Location, wanted: ReadOptions) -> Iterator[Record]:
    """An utterance is SPEAKER/CHAPTER/SPEAKER_CHAPTER_N_M.wav, with two transcripts beside it."""
    present = set(paths)
    for path in paths:
        if path.endswith(".normalized.txt") and f"{path.removesuffix('.normalized.txt')}.wav" not in present:
            yield Record(path, {}, "has no .wav of the same name", ignored=True)
        elif path.endswith(".wav"):
            stem = path.removesuffix(".wav")
            speaker = stem.rpartition("/")[2].partition("_")[0]
            sample = SampleFiles({"key": stem, "speaker": speaker, "wav": folder / path})
            for ending, name in _LIBRITTS_TEXTS.items():
                if name in wanted.names and stem + ending in present:
                    sample.add_text(name, partial((folder / (stem + ending)).read, most=MAX_JSON_BYTES + 1))
            yield Record(stem, sample.fields, sample.problem)
