"""Checkpoints as files: committing, verifying, listing and pruning. Tensors are the worker half's business.

A checkpoint is the folder `checkpoints/step-N`. It exists once commit.json does, which is written last and gives
each file's size and SHA-256. Files carry their attempt's number, so a superseded attempt that is still writing
cannot overwrite those of the owner.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.errors import RunnerError
from runner.runs.attempt import Attempt
from runner.storage import Location, digest, require_known_format

FORMAT = 1
COMMIT = "commit.json"
_FOLDER = re.compile(r"step-(\d+)")
_WRITER = re.compile(r"attempt(\d+)-")


class CorruptCheckpoint(RunnerError):
    """A committed checkpoint is no longer what was written."""


def step_folder(step: int) -> str:
    return f"step-{step:08d}"


def writer_of(file_name: str) -> int | None:
    """The number of the attempt that wrote a checkpoint's file."""
    return int(match[1]) if (match := _WRITER.match(file_name)) else None


@dataclass(frozen=True)
class Checkpoint:
    folder: Location
    step: int

    @cached_property
    def files(self) -> dict[str, dict[str, Any]]:
        try:
            commit = json.loads((self.folder / COMMIT).read())
            require_known_format(commit, FORMAT, self.folder)
            if commit["step"] == self.step and commit["checksum"] == digest(commit["files"]):
                return commit["files"]
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{self.folder / COMMIT} is missing") from None
        except (ValueError, KeyError, TypeError):
            pass
        raise CorruptCheckpoint(f"{self.folder / COMMIT} is damaged")

    @property
    def identity(self) -> str:
        return digest([entry["sha256"] for entry in self.files.values()])

    @cached_property
    def index(self) -> dict[str, Any]:
        return self.read_json("index")

    @property
    def attempt_number(self) -> int:
        """Of the attempt that wrote it."""
        return max(writer_of(name) or 0 for name in self.files)

    def has(self, part: str) -> bool:
        return any(entry["part"] == part for entry in self.files.values())

    def check_sizes(self) -> None:
        """The check that costs no reading."""
        present = self.folder.entries()
        for name, entry in self.files.items():
            self._require_size(name, entry, present[name]["size"] if name in present else None)

    def read(self, name: str) -> bytes:
        """A file's verified contents."""
        try:
            data = (self.folder / name).read()
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{self.folder / name} is missing") from None
        self._require_size(name, self.files[name], len(data))
        if hashlib.sha256(data).hexdigest() != self.files[name]["sha256"]:
            raise CorruptCheckpoint(f"{self.folder / name} was altered: its checksum does not match")
        return data

    def read_json(self, part: str) -> dict[str, Any]:
        (name,) = (name for name, entry in self.files.items() if entry["part"] == part)
        return json.loads(self.read(name))

    def state(self) -> dict[str, Any]:
        return self.read_json("state")

    def write(self, owner: Attempt, part: str, suffix: str, data: bytes) -> tuple[str, dict[str, Any]]:
        """Gives the file's name and its entry for `commit`."""
        name = f"attempt{owner.number}-{part}{suffix}"
        (self.folder / name).write(data, durable=True)
        return name, {"part": part, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}

    def commit(self, owner: Attempt, files: dict[str, dict[str, Any]]) -> None:
        file = self.folder / COMMIT
        commit = {"format": FORMAT, "step": self.step, "files": files, "checksum": digest(files)}
        owner.require_ownership()
        # An attempt that was suspended just here, and has been superseded since, must not undo its successor's work.
        if not file.create_json(commit):
            owner.require_ownership()
            file.write_json(commit, durable=True)
        for leftover in set(self.folder.names()) - {COMMIT, *files}:
            if (writer_of(leftover) or 0) <= owner.number:
                (self.folder / leftover).remove()

    def abandon(self, owner: Attempt) -> None:
        """Remove what this attempt has written, unless it is committed."""
        if COMMIT not in (names := self.folder.names()):
            for name in names:
                if name.startswith(f"attempt{owner.number}-"):
                    (self.folder / name).remove()

    def remove(self) -> None:
        # The commit goes first, so that a half-deleted folder is no checkpoint.
        (self.folder / COMMIT).remove()
        self.folder.remove()

    def _require_size(self, name: str, entry: dict[str, Any], size: int | None) -> None:
        if size != entry["size"]:
            found = "is missing" if size is None else f"has {size} bytes, not {entry['size']}"
            raise CorruptCheckpoint(f"{self.folder / name} {found}")


class Checkpoints:
    def __init__(self, run_folder: Location) -> None:
        self.folder = run_folder / "checkpoints"
        self.frozen = Checkpoint(run_folder / "frozen", 0)
        """The weights that do not train. They are written once, before the first step."""

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / step_folder(step), step)

    def _started(self) -> list[Checkpoint]:
        steps = sorted({int(match[1]) for name in self.folder.names() if (match := _FOLDER.fullmatch(name))})
        return [self.at(step) for step in reversed(steps)]

    def committed(self) -> list[Checkpoint]:
        """Newest first."""
        return [checkpoint for checkpoint in self._started() if (checkpoint.folder / COMMIT).exists()]

    def prune(
        self, owner: Attempt, newest: int, keep: int, damaged: Collection[int], spared: Collection[int] = ()
    ) -> None:
        """Keep `keep` valid checkpoints up to the one just committed, and the spared ones. Later steps stay too."""
        kept = 1
        for checkpoint in (checkpoint for checkpoint in self._started() if checkpoint.step < newest):
            if kept < keep and checkpoint.step not in damaged:
                with contextlib.suppress(CorruptCheckpoint):
                    checkpoint.check_sizes()
                    kept += 1
                    continue
            if checkpoint.step not in spared:
                owner.require_ownership()
                checkpoint.remove()
