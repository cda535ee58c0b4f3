"""A temporary folder on one node, through which workers tell their supervisor what torchrun would not pass on."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from runner.activity import ActivitySnapshot, ActivityTracker
from runner.storage import Location


@dataclass(frozen=True)
class Outcome:
    rank: int
    exit_code: int
    time: float
    cause: str = ""
    traceback: str = ""
    retry: bool = False
    """Whether starting the workers again might help."""
    unsaved: bool = False
    """Whether this rank had finished steps since it started."""
    echo: bool = False
    """Whether it only noticed that another rank had failed."""
    hung_at: int | None = None
    """For a hang, how far the rank had got. The least over the nodes is the cause."""


@dataclass(frozen=True)
class Scratch:
    folder: Path

    def announce(self, rank: int) -> ActivityTracker:
        activity = ActivityTracker(self.folder / f"activity-{rank}")
        Location.of(self.folder / f"pid-{rank}").write_json(os.getpid())
        return activity

    def sighting(self, rank: int) -> ActivitySnapshot:
        return ActivitySnapshot.of(self.folder / f"activity-{rank}")

    def pids(self) -> dict[int, int]:
        return {int(file.name.removeprefix("pid-")): int(file.read_text()) for file in self.folder.glob("pid-*")}

    def conclude(self, outcome: Outcome) -> None:
        Location.of(self.folder / f"outcome-{outcome.rank}").write_json(vars(outcome))

    def outcomes(self) -> dict[int, Outcome]:
        outcomes = (Outcome(**Location.of(file).read_json()) for file in self.folder.glob("outcome-*"))
        return {outcome.rank: outcome for outcome in outcomes}

    def record_exit_codes(self, codes: dict[int, int]) -> None:
        Location.of(self.folder / "exit-codes").write_json(codes)

    def exit_codes(self) -> dict[int, int]:
        """Of the ranks that torchrun saw fail. A negative code is a signal."""
        return {int(rank): code for rank, code in (Location.of(self.folder / "exit-codes").read_json() or {}).items()}

    def mark_saving(self, saving: bool) -> None:
        mark = self.folder / f"saving-{os.getpid()}"
        if saving:
            mark.touch()
        else:
            mark.unlink(missing_ok=True)

    def is_saving(self) -> bool:
        return any(self.folder.glob("saving-*"))
