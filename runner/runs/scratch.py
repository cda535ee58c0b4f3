"""A node-local temporary folder in which workers report to their supervisor what torchrun does not pass on."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from runner.activity import ActivitySnapshot, ActivityTracker
from runner.storage import Location


@dataclass(frozen=True)
class Outcome:
    """How one rank ended. The field names are JSON keys in the run store."""

    rank: int
    exit_code: int
    time: float
    cause: str = ""
    traceback: str = ""
    retry: bool = False
    """Whether restarting the workers might help."""
    unsaved: bool = False
    """Whether this rank had completed any steps since it started."""
    echo: bool = False
    """Whether this rank failed only as a consequence of another rank's failure."""
    hung_at: int | None = None
    """For a hang, how far the rank had progressed. The node with the lowest value is the cause."""


@dataclass(frozen=True)
class Scratch:
    """The files that the workers of one node share with its supervisor."""

    folder: Path

    def register_rank(self, rank: int) -> ActivityTracker:
        """Record this process as `rank`, and return the tracker through which it reports its activity."""
        activity = ActivityTracker(self.folder / f"activity-{rank}")
        Location.of(self.folder / f"pid-{rank}").write_json(os.getpid())
        return activity

    def activity_snapshot(self, rank: int) -> ActivitySnapshot:
        """Return what `rank` last reported that it was doing."""
        return ActivitySnapshot.of(self.folder / f"activity-{rank}")

    def pids(self) -> dict[int, int]:
        """Return the workers' process ids, by rank."""
        return {int(file.name.removeprefix("pid-")): int(file.read_text()) for file in self.folder.glob("pid-*")}

    def record_outcome(self, outcome: Outcome) -> None:
        """Record how a rank ended."""
        Location.of(self.folder / f"outcome-{outcome.rank}").write_json(vars(outcome))

    def outcomes(self) -> dict[int, Outcome]:
        outcomes = (Outcome(**Location.of(file).read_json()) for file in self.folder.glob("outcome-*"))
        return {outcome.rank: outcome for outcome in outcomes}

    def record_exit_codes(self, codes: dict[int, int]) -> None:
        Location.of(self.folder / "exit-codes").write_json(codes)

    def exit_codes(self) -> dict[int, int]:
        """Return the exit codes of the ranks that torchrun saw fail. A negative code is a signal number."""
        return {int(rank): code for rank, code in (Location.of(self.folder / "exit-codes").read_json() or {}).items()}

    def require_gpus(self, count: int) -> None:
        """Make torchrun fail unless it sees this many GPUs. It is for a script, which would fall back to the CPU."""
        Location.of(self.folder / "gpus").write_json(count)

    def required_gpus(self) -> int:
        return Location.of(self.folder / "gpus").read_json() or 0

    def mark_saving(self, saving: bool) -> None:
        """Record whether this process is writing a checkpoint."""
        mark = self.folder / f"saving-{os.getpid()}"
        if saving:
            mark.touch()
        else:
            mark.unlink(missing_ok=True)

    def is_saving(self) -> bool:
        """Return whether any worker on this node is writing a checkpoint."""
        return any(self.folder.glob("saving-*"))
