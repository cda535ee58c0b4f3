"""What a tracker is. One is registered under the entry-point group `runner.tracker`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from runner.manifest.schema import Manifest
from runner.runs.run import Run
from runner.trackers.samples import TrackedSample


class Tracker(ABC):
    """All attempts of a run go to one run of the tracker. Its module imports the library only in `__init__`."""

    library: ClassVar[str]
    """The module that must be installed."""

    @abstractmethod
    def __init__(self, run: Run, manifest: Manifest) -> None: ...

    @abstractmethod
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def log_samples(self, step: int, samples: Sequence[TrackedSample]) -> None:  # noqa: B027
        """One for each prompt."""

    def restart(self, step: int) -> None:  # noqa: B027
        """What was logged after this step is superseded."""

    def flush(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def close(self, state: str) -> None: ...
