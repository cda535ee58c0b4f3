"""What launchers and trackers may use of a run in the run store."""

from collections.abc import Sequence
from typing import Any, Protocol

from runner.storage import Location


class StoredAttempt(Protocol):
    """One start of a run."""

    run_folder: Location
    number: int
    folder: Location
    """The attempt's own folder, `attempts/N`."""

    @property
    def record(self) -> dict[str, Any]:
        """The contents of attempt.json."""

    def read(self, name: str) -> dict[str, Any]:
        """Read one of the attempt's JSON files, such as "status". A missing one is empty."""


class StoredRun(Protocol):
    """A run, with all its attempts."""

    id: str
    folder: Location

    def attempts(self) -> Sequence[StoredAttempt]:
        """List the attempts, oldest first."""
