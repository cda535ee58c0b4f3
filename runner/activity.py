"""What a rank is doing, in a few mapped bytes that its supervisor reads. That tells a hang from slow work."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

_LAYOUT = struct.Struct("5q")


class Activity(IntEnum):
    STARTING = 0
    LOADING = 1
    WAITING = 2
    FORWARD = 3
    BACKWARD = 4
    UPDATING = 5
    LOGGING = 6
    SAVING = 7
    EVALUATING = 8
    SAMPLING = 9


_WORDS = {
    Activity.STARTING: "starting",
    Activity.LOADING: "loading the data of step {}",
    Activity.WAITING: "waiting for the other ranks at step {}",
    Activity.FORWARD: "in the forward pass of step {}",
    Activity.BACKWARD: "in the backward pass of step {}, which also sums the gradients over the ranks",
    Activity.UPDATING: "in the update of step {}, which also sums the losses over the ranks",
    Activity.LOGGING: "logging step {}",
    Activity.SAVING: "saving step {}",
    Activity.EVALUATING: "evaluating step {}",
    Activity.SAMPLING: "sampling at step {}",
}


class ActivitySnapshot(NamedTuple):
    moves: int
    """All ranks make the same moves, so the one with the fewest holds the others up."""
    doing: int
    step: int
    pulses: int
    patient: int
    """It waits for another rank's work, which may take any time."""

    @classmethod
    def of(cls, file: Path) -> ActivitySnapshot:
        return cls(*_LAYOUT.unpack(file.read_bytes().ljust(_LAYOUT.size, b"\0")))

    def __str__(self) -> str:
        return _WORDS[Activity(self.doing)].format(self.step)


class ActivityTracker:
    """Without a file, nobody watches."""

    def __init__(self, file: Path | None = None) -> None:
        self._memory: bytearray | mmap.mmap = bytearray(_LAYOUT.size)
        if file:
            file.write_bytes(self._memory)
            with file.open("r+b") as stream:
                self._memory = mmap.mmap(stream.fileno(), 0)
        self._moves = self._step = self._pulses = self._patient = 0
        self.doing = Activity.STARTING

    def begin(self, doing: Activity, step: int | None = None) -> None:
        self._moves, self.doing, self._step = self._moves + 1, doing, self._step if step is None else step
        self._show()

    def advance(self, *_: object) -> None:
        """A move within what it is doing, just before it needs the other ranks."""
        self._moves += 1
        self._show()

    def pulse(self, *_: object) -> None:
        """Long work is getting on. Any thread may say so."""
        self._pulses += 1
        self._show()

    @contextmanager
    def patiently(self) -> Iterator[None]:
        self._patient = 1
        self._show()
        yield
        self._patient = 0
        self._show()

    def _show(self) -> None:
        _LAYOUT.pack_into(self._memory, 0, self._moves, self.doing, self._step, self._pulses, self._patient)
