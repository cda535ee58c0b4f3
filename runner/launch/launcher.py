"""What a launcher does: it gets a job, `python -m runner.launch.job`, running somewhere. The job does the rest."""

from __future__ import annotations

from typing import Protocol

from runner.manifest import registry
from runner.manifest.runspec import RunSpec
from runner.manifest.schema import Manifest
from runner.runs.attempt import Attempt


class Launcher(Protocol):
    def check(self, manifest: Manifest) -> None:
        """Raise UserError for settings that this launcher cannot honour, without looking at any machine."""

    def render(self, attempt: Attempt, spec: RunSpec) -> str:
        """What `submit` would start. It changes nothing."""

    def submit(self, attempt: Attempt, *, detach: bool) -> None:
        """Start the job. Unless detached it may end with this process."""

    def interrupt(self, attempt: Attempt) -> None:
        """Have the job that this launcher has just submitted save and stop."""


def launcher_for(manifest: Manifest) -> Launcher:
    return registry.lookup("launcher", manifest.launch.on)()
