"""Tells which parts of an output folder are complete, by watching how a script writes them.

Files are judged in *groups*, so that a checkpoint's files are uploaded together. A group is a numbered checkpoint
folder, or else a top-level folder, or else the files at the top level.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import stat
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runner.runs.script_output import checkpoint_folder, series_of

SLOW_SAVE_SECONDS = 600
"""How long a checkpoint may lack files that the previous one had, before it counts as complete without them."""
_REWRITES_OF_A_LOG = 5
_MAX_JSON_BYTES = 16 << 20
_TRAINER_STATE = "trainer_state.json"
_LOG = re.compile(r"\.(log|out|err|jsonl|csv|tsv|wandb)$|(log|out|err)[^/]*\.txt$|events\.out\.tfevents\.")


class FileState(NamedTuple):
    """What shows that a file has changed."""

    size: int
    modified: int
    link: str = ""
    """The target, if it is a symbolic link."""


def state_of(file: Path) -> FileState | None:
    """Return the state of a regular file or symbolic link, and None for anything else."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISLNK((found := file.lstat()).st_mode):
            return FileState(0, found.st_mtime_ns, os.readlink(file))
        if stat.S_ISREG(found.st_mode):
            return FileState(found.st_size, found.st_mtime_ns)
    return None


def scan(folder: Path) -> dict[str, FileState]:
    """Return the state of every file under a folder, by relative path."""
    files = (Path(parent, name) for parent, folders, names in os.walk(folder) for name in (*folders, *names))
    return {str(file.relative_to(folder)): state for file in files if (state := state_of(file))}


def group_of(path: str) -> str:
    return checkpoint_folder(path) or (path.partition("/")[0] if "/" in path else "")


def by_group(paths: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[group_of(path)].append(path)
    return dict(groups)


def is_truncated(file: Path) -> bool:
    """Return whether a file of torch.save, safetensors or JSON ends early. Other formats cannot be checked."""
    if file.is_symlink():
        return False
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(8)
        try:
            if file.suffix == ".safetensors":
                if (length := int.from_bytes(start, "little")) > size - 8:
                    return True
                tensors = json.loads(stream.read(length)).values()
                return size < 8 + length + max((t["data_offsets"][1] for t in tensors if "shape" in t), default=0)
            if file.suffix == ".json" and size <= _MAX_JSON_BYTES:
                # Only the first value is parsed, because some .json files hold one on each line.
                json.JSONDecoder().raw_decode((start + stream.read()).decode("utf-8-sig").lstrip())
        except (ValueError, AttributeError, KeyError, TypeError):
            return True
    if file.suffix in (".pt", ".pth", ".ckpt", ".bin", ".npz"):
        return size == 0 or (start.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(file))
    return False


@dataclass
class _Series:
    """The newest of a series of checkpoint folders, its file names without their numbers, and its predecessor's."""

    latest: str
    names: set[str]
    previous_names: set[str]


class FolderWatcher:
    """Remembers when each group of a folder last changed. Times are in seconds, on the caller's clock."""

    def __init__(self, folder: Path, *, is_only_node: bool) -> None:
        self._folder, self.files = folder, scan(folder)
        self._changed_at: dict[str, float] = {}
        self._open: set[str] = set()
        self._rewrites, self._rewritten_at = Counter[str](), dict[str, float]()
        self._series: dict[str, _Series] = {}
        self._checkpoints: set[str] = set()
        # Restored checkpoints hold the files of all nodes, so they do not show what one of several nodes writes.
        self._note_checkpoints(self.files if is_only_node else ())

    def look(self, now: float, being_written: Collection[str], quiet_seconds: float) -> None:
        """Scan the folder. `being_written` are the real paths of the files that are open for writing."""
        before, self.files = self.files, scan(self._folder)
        prefix = f"{os.path.realpath(self._folder)}/"
        self._open = {path.removeprefix(prefix) for path in being_written if path.startswith(prefix)}
        self._note_checkpoints(self.files.keys() - before.keys())
        for path, state in self.files.items():
            if state != before.get(path) and path not in self._open:
                is_frequent = now - self._rewritten_at.get(path, -math.inf) < quiet_seconds
                self._rewrites[path], self._rewritten_at[path] = self._rewrites[path] * is_frequent + 1, now
            if (state != before.get(path) or path in self._open) and not self.is_log(path):
                self._changed_at[group_of(path)] = now
        # A checkpoint that is being deleted is as incomplete as one that is being written.
        for path in before.keys() - self.files.keys():
            self._changed_at[group_of(path)] = now

    def is_log(self, path: str) -> bool:
        """Return whether a file changes all the time, so that waiting for it would hold its group back forever."""
        return not checkpoint_folder(path) and (self.is_appended(path) or self._rewrites[path] >= _REWRITES_OF_A_LOG)

    def is_appended(self, path: str) -> bool:
        """Return whether the name is that of a file that only grows, so that any prefix of it is valid."""
        return bool(_LOG.search(path))

    def idle_seconds(self, group: str, now: float) -> float:
        return now - self._changed_at.get(group, -math.inf)

    def lacks_files(self, group: str, now: float) -> bool:
        """Return whether a checkpoint folder is known to be incomplete, even if nothing is being written to it."""
        # transformers' Trainer writes this mark while it saves on a signal, and otherwise writes its state last.
        if f"{group}/checkpoint-is-incomplete.txt" in self.files:
            return True
        series = self._series.get(series_of(group))
        if series is None or series.latest != group or f"{group}/{_TRAINER_STATE}" in self.files:
            return False
        is_partial = "training_args.bin" in series.names or not series.names.issuperset(series.previous_names)
        return is_partial and self.idle_seconds(group, now) < SLOW_SAVE_SECONDS

    def is_first_checkpoint(self, group: str) -> bool:
        """Return whether this is a checkpoint folder with no earlier one to compare its files with."""
        series = self._series.get(series_of(group))
        is_first = series is not None and series.latest == group and not series.previous_names
        return is_first and f"{group}/{_TRAINER_STATE}" not in self.files

    def is_evidently_complete(self, group: str, paths: Collection[str]) -> bool:
        """Return whether a checkpoint folder has all the usual files, whole, and the script has moved on from it."""
        if (series := self._series.get(series_of(group))) is None or not self._open.isdisjoint(paths):
            return False
        has_moved_on = series.latest != group or f"{group}/{_TRAINER_STATE}" in self.files
        has_all_files = _names_in(group, paths) >= series.names | series.previous_names
        with contextlib.suppress(FileNotFoundError):
            return has_moved_on and has_all_files and not any(is_truncated(self._folder / path) for path in paths)
        return False

    def was_open(self, path: str) -> bool:
        return path in self._open

    def _note_checkpoints(self, new_paths: Iterable[str]) -> None:
        """Follow each series to its newest folder, and record which files that has."""
        for path in sorted(new_paths, key=lambda path: self.files[path].modified):
            if (folder := checkpoint_folder(path)) and folder not in self._checkpoints:
                self._checkpoints.add(folder)
                previous = self._series.get(series_of(folder))
                self._series[series_of(folder)] = _Series(folder, set(), self._names(previous) if previous else set())
        for series in self._series.values():
            series.names = self._names(series)

    def _names(self, series: _Series) -> set[str]:
        """Return the names in the series' newest folder. If the script has deleted it, those that were last seen."""
        return _names_in(series.latest, self.files) or series.names


def _names_in(folder: str, paths: Iterable[str]) -> set[str]:
    """Return the names of the folder's files, without their numbers."""
    return {re.sub(r"\d+", "#", path.removeprefix(f"{folder}/")) for path in paths if path.startswith(f"{folder}/")}
