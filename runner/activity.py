"""Publishes what a rank is doing in a small memory-mapped file. The agent reads it to tell a hang from slow work."""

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
    """The phases of a rank's work."""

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


_DESCRIPTIONS = {
    Activity.STARTING: "starting",
    Activity.LOADING: "loading the data of step {}",
    Activity.WAITING: "waiting for the other ranks at step {}",
    Activity.FORWARD: "in the forward pass of step {}",
    Activity.BACKWARD: "in the backward pass of step {}, which includes the gradient reduction",
    Activity.UPDATING: "in the update of step {}, which includes the loss all-reduce",
    Activity.LOGGING: "logging step {}",
    Activity.SAVING: "saving step {}",
    Activity.EVALUATING: "evaluating step {}",
    Activity.SAMPLING: "sampling at step {}",
}


class ActivitySnapshot(NamedTuple):
    """The contents of one rank's activity file at one moment."""

    transitions: int
    """Calls of `begin` and `advance`. All ranks make the same calls, so the one with the fewest blocks the others."""
    activity: int
    step: int
    heartbeats: int
    """Calls of `pulse`. These may differ between ranks."""
    waiting_for_peer: int
    """1 while the rank waits for another rank's work, which has no time limit."""

    @classmethod
    def of(cls, file: Path) -> ActivitySnapshot:
        return cls(*_LAYOUT.unpack(file.read_bytes().ljust(_LAYOUT.size, b"\0")))

    def __str__(self) -> str:
        return _DESCRIPTIONS[Activity(self.activity)].format(self.step)


class ActivityTracker:
    """Records a rank's progress for hang detection. Without a file it keeps the record in memory, unmonitored."""

    def __init__(self, file: Path | None = None) -> None:
        self._memory: bytearray | mmap.mmap = bytearray(_LAYOUT.size)
        if file:
            file.write_bytes(self._memory)
            with file.open("r+b") as stream:
                self._memory = mmap.mmap(stream.fileno(), 0)
        self._transitions = self._step = self._heartbeats = self._waiting_for_peer = 0
        self.doing = Activity.STARTING

    def begin(self, doing: Activity, step: int | None = None) -> None:
        """Record the start of a new activity, and the step if it has changed."""
        self._transitions, self.doing, self._step = self._transitions + 1, doing, self._step if step is None else step
        self._publish()

    def advance(self, *_: object) -> None:
        """Record progress within the current activity, just before a collective. All ranks must make the same calls."""
        self._transitions += 1
        self._publish()

    def pulse(self, *_: object) -> None:
        """Record that long-running work is still making progress. Any thread may call this."""
        self._heartbeats += 1
        self._publish()

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """Exempt this rank from hang detection while it waits for another rank's work."""
        self._waiting_for_peer = 1
        self._publish()
        yield
        self._waiting_for_peer = 0
        self._publish()

    def _publish(self) -> None:
        _LAYOUT.pack_into(
            self._memory, 0, self._transitions, self.doing, self._step, self._heartbeats, self._waiting_for_peer
        )
