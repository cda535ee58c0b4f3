"""Launch and manage runs from Python.

Like the command line, this module never imports torch. Failures raise `RunnerError`, whose message is written to be
shown to the user as it is.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runner.errors import RunnerError, UserError
from runner.launch import observe
from runner.launch.submit import Submission, amended, plan_fork, plan_launch, plan_resume
from runner.manifest.resolve import resolve, resolve_sweep
from runner.manifest.runspec import RunSpec
from runner.runs.attempt import State
from runner.runs.run import Run
from runner.runs.script_output import copy_output
from runner.runs.store import Store
from runner.storage import Location

__all__ = [
    "Handle",
    "RunSpec",
    "RunnerError",
    "UserError",
    "find",
    "fork",
    "launch",
    "resolve",
    "resolve_sweep",
    "resume",
]

Place = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Handle:
    """A reference to a run. The run continues even if this process exits."""

    _run: Run

    @property
    def id(self) -> str:
        return self._run.id

    @property
    def uri(self) -> str:
        """The location of the run's folder in the run store."""
        return self._run.folder.uri

    def status(self) -> dict[str, Any]:
        """Return the run's status, as `runner status --json` prints it."""
        return observe.status_of(self._run)

    def metrics(self) -> list[dict[str, Any]]:
        """Return one record of metrics for each logged step, in step order."""
        return self._run.metrics()

    def download(self, folder: str | os.PathLike[str]) -> None:
        """Copy a script run's output folder to a new or empty local folder."""
        copy_output(self._run, Location.of(folder))

    def wait(self) -> State:
        """Block until the run has ended, and return its final state."""
        return self._wait_for_end(stopping=False)

    def stop(self) -> State:
        """Make the run finish its current step, save a checkpoint and stop. Block until then, and return its state."""
        return self._wait_for_end(stopping=True)

    def _wait_for_end(self, *, stopping: bool) -> State:
        observe.wait_for_end(self._run, stopping=stopping)
        state = observe.health_of(self._run.latest()).state
        observe.clean_up(self._run.latest(), entirely=False)
        return state


def launch(spec: RunSpec, *, runs: Place = None, run_id: str | None = None) -> Handle:
    """Submit a new run, and return without waiting for it.

    `spec` comes from `resolve`. `runs` is the run store, which defaults to `$RUNNER_RUNS` or `./runs`.
    """
    return _submit(plan_launch(spec, Store(runs), run_id))


def resume(
    run: str,
    sets: Sequence[str] = (),
    *,
    runs: Place = None,
    allow_change: bool = False,
    upgrade: bool = False,
    step: int | None = None,
) -> Handle:
    """Resume a run from its latest valid checkpoint, and return without waiting for it.

    `run` is an id, a unique id prefix or a URI. `sets` are `KEY=VALUE` overrides, and `allow_change` permits those that
    affect the result. `upgrade` switches to a container image with the current code. `step` first rolls the run back to
    that checkpoint. A finished run with no steps left is not changed.

    A script starts again on the same output folder, and with `upgrade` from its current code. Whether it resumes
    exactly is up to the script.
    """
    found = Store(runs).find(run)
    spec = amended(found, sets)
    submission = plan_resume(found, spec, allow_change=allow_change, upgrade=upgrade, step=step)
    return _submit(submission) if submission else Handle(found)


def fork(
    run: str,
    sets: Sequence[str] = (),
    *,
    runs: Place = None,
    step: int | None = None,
    run_id: str | None = None,
    upgrade: bool = False,
) -> Handle:
    """Submit a new run that continues from a checkpoint of `run`, by default the latest."""
    parent = Store(runs).find(run)
    return _submit(plan_fork(parent, amended(parent, sets), Store(runs), run_id, step=step, upgrade=upgrade))


def find(run: str, *, runs: Place = None) -> Handle:
    """Return a handle to an existing run, given its id, a unique id prefix or its URI."""
    return Handle(Store(runs).find(run))


def _submit(submission: Submission) -> Handle:
    submission.prepare()
    submission.submit(detach=True)
    return Handle(submission.run)
