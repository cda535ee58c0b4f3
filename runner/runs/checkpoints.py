"""The files of a checkpoint: committing, verifying, listing and pruning. `runner.checkpoint` handles the tensors.

A checkpoint is the folder `checkpoints/step-N`. It counts as complete once commit.json exists, which is written last
and lists each file's size and SHA-256. File names include the number of the attempt that wrote them, so a superseded
attempt that is still writing cannot overwrite the files of the current one.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from runner.errors import RunnerError
from runner.runs.attempt import Attempt
from runner.storage import Location, digest, require_known_format

FORMAT = 2
"""The newest format. A checkpoint has format 1 unless the entry of one of its files asks for a later one."""
COMMIT = "commit.json"
_FOLDER = re.compile(r"step-(\d+)")
_ATTEMPT_PREFIX = re.compile(r"attempt(\d+)-")


class CorruptCheckpoint(RunnerError):
    """Raised when a file of a committed checkpoint is missing or does not match its recorded size or checksum."""


def step_folder(step: int) -> str:
    """Return the folder name for a step, zero-padded so that names sort in step order."""
    return f"step-{step:08d}"


def step_of(folder_name: str) -> int | None:
    """Return the step that a `step_folder` name stands for, or None for any other name."""
    return int(match[1]) if (match := _FOLDER.fullmatch(folder_name)) else None


def writer_of(file_name: str) -> int | None:
    """Return the number of the attempt that wrote a checkpoint file, or None if the name contains none."""
    return int(match[1]) if (match := _ATTEMPT_PREFIX.match(file_name)) else None


@dataclass(frozen=True)
class Checkpoint:
    """The folder of one checkpoint, which may not be committed yet."""

    folder: Location
    step: int
    _json_files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def files(self) -> dict[str, dict[str, Any]]:
        """The part, size and SHA-256 of each file, by name, as listed in commit.json."""
        try:
            commit = json.loads((self.folder / COMMIT).read())
            require_known_format(commit, FORMAT, self.folder)
            if commit["step"] == self.step and commit["checksum"] == digest(commit["files"]):
                return commit["files"]
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{self.folder / COMMIT} is missing") from None
        except (ValueError, KeyError, TypeError):
            pass
        raise CorruptCheckpoint(f"{self.folder / COMMIT} is corrupt")

    @property
    def identity(self) -> str:
        """A hash of the checkpoint's contents, independent of its location and file names."""
        return digest([entry["sha256"] for entry in self.files.values()])

    @cached_property
    def index(self) -> dict[str, Any]:
        """The JSON part that describes the stored tensors."""
        return self.read_json("index")

    @property
    def attempt_number(self) -> int:
        """The number of the attempt that wrote this checkpoint."""
        return max(writer_of(name) or 0 for name in self.files)

    def has(self, part: str) -> bool:
        """Return whether the checkpoint includes a part, such as "ema" or "optimizer"."""
        return any(entry["part"] == part for entry in self.files.values())

    def check_sizes(self) -> None:
        """Raise `CorruptCheckpoint` if a file is missing or has the wrong size. The contents are not read."""
        present = self.folder.entries()
        for name, entry in self.files.items():
            self._require_size(name, entry, present[name]["size"] if name in present else None)

    def read(self, name: str) -> bytes:
        """Return a file's contents, after verifying its size and checksum."""
        file = self.folder / name
        try:
            data = file.read()
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{file} is missing") from None
        self._require_size(name, self.files[name], len(data))
        if hashlib.sha256(data).hexdigest() != self.files[name]["sha256"]:
            raise CorruptCheckpoint(f"{file} was altered: its checksum does not match")
        return data

    def read_json(self, part: str) -> dict[str, Any]:
        return json.loads(self._json_file(part))

    def prefetch(self) -> None:
        """Read the files that every rank needs, so that a pickled copy has them. Corruption is raised on their use."""
        for part in ("state", "index"):
            with contextlib.suppress(CorruptCheckpoint):
                self._json_file(part)

    def state(self) -> dict[str, Any]:
        """Return the training state that is stored as JSON rather than as tensors."""
        return self.read_json("state")

    def write(self, owner: Attempt, part: str, suffix: str, data: bytes) -> tuple[str, dict[str, Any]]:
        """Write one file durably, and return its name and the entry to pass to `commit`."""
        name = f"attempt{owner.number}-{part}{suffix}"
        (self.folder / name).write(data, durable=True)
        return name, {"part": part, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}

    def commit(self, owner: Attempt, files: dict[str, dict[str, Any]]) -> None:
        """Write commit.json, which makes the checkpoint complete, and delete leftovers of earlier tries."""
        file = self.folder / COMMIT
        version = max(entry.get("format", 1) for entry in files.values())
        commit = {"format": version, "step": self.step, "files": files, "checksum": digest(files)}
        owner.require_ownership()
        # Create the file exclusively. An attempt that was suspended at this point and has since been superseded must
        # not overwrite its successor's commit.
        if not file.create_json(commit):
            owner.require_ownership()
            file.write_json(commit, durable=True)
        for leftover in set(self.folder.names()) - {COMMIT, *files}:
            if (writer_of(leftover) or 0) <= owner.number:
                (self.folder / leftover).remove()

    def abandon(self, owner: Attempt) -> None:
        """Delete the files that `owner` wrote here, unless the checkpoint is committed."""
        if COMMIT not in (names := self.folder.names()):
            for name in names:
                if name.startswith(f"attempt{owner.number}-"):
                    (self.folder / name).remove()

    def remove(self) -> None:
        # Delete commit.json first, so that a partly deleted folder is not mistaken for a checkpoint.
        (self.folder / COMMIT).remove()
        self.folder.remove()

    def _json_file(self, part: str) -> bytes:
        if part not in self._json_files:
            (name,) = (name for name, entry in self.files.items() if entry["part"] == part)
            self._json_files[part] = self.read(name)
        return self._json_files[part]

    def _require_size(self, name: str, entry: dict[str, Any], size: int | None) -> None:
        if size != entry["size"]:
            found = "is missing" if size is None else f"has {size} bytes, not {entry['size']}"
            raise CorruptCheckpoint(f"{self.folder / name} {found}")


class Checkpoints:
    """All checkpoints of one run."""

    def __init__(self, run_folder: Location) -> None:
        self.folder = run_folder / "checkpoints"
        self.frozen = Checkpoint(run_folder / "frozen", 0)
        """The frozen weights, which are written once, before the first step, and shared by all checkpoints."""

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / step_folder(step), step)

    def _started(self) -> list[Checkpoint]:
        """Return all checkpoint folders, committed or not, newest first."""
        steps = sorted({step for step in map(step_of, self.folder.names()) if step is not None})
        return [self.at(step) for step in reversed(steps)]

    def committed(self) -> list[Checkpoint]:
        """Return the complete checkpoints, newest first."""
        return [checkpoint for checkpoint in self._started() if (checkpoint.folder / COMMIT).exists()]

    def prune(
        self, owner: Attempt, newest: int, keep: int, corrupt: Collection[int], protected: Collection[int] = ()
    ) -> None:
        """Delete old checkpoints, keeping `keep` valid ones up to and including step `newest`.

        Steps in `corrupt` do not count toward `keep`. Steps in `protected` and steps after `newest` are never deleted.
        """
        kept = 1
        for checkpoint in (checkpoint for checkpoint in self._started() if checkpoint.step < newest):
            if kept < keep and checkpoint.step not in corrupt:
                with contextlib.suppress(CorruptCheckpoint):
                    checkpoint.check_sizes()
                    kept += 1
                    continue
            if checkpoint.step not in protected:
                owner.require_ownership()
                checkpoint.remove()
