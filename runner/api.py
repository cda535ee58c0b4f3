"""Runs from Python. Like the command, it never imports torch, and raises `RunnerError` with a whole message."""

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
from runner.runs.store import Store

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
    """A run, which goes on whether or not this process does."""

    _run: Run

    @property
    def id(self) -> str:
        return self._run.id

    @property
    def uri(self) -> str:
        return self._run.folder.uri

    def status(self) -> dict[str, Any]:
        """As `runner status --json` prints it."""
        return observe.status_of(self._run)

    def metrics(self) -> list[dict[str, Any]]:
        return self._run.metrics()

    def wait(self) -> State:
        """Until it has ended."""
        return self._ended(stopping=False)

    def stop(self) -> State:
        """Have it finish its step and save, and wait for that."""
        return self._ended(stopping=True)

    def _ended(self, *, stopping: bool) -> State:
        observe.wait_for_end(self._run, stopping=stopping)
        state = observe.health_of(self._run.latest()).state
        observe.clean_up(self._run.latest(), entirely=False)
        return state


def launch(spec: RunSpec, *, runs: Place = None, run_id: str | None = None) -> Handle:
    """Returns once the run is submitted. `runs` is the run store."""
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
    """`run` is an id, a unique prefix or a URI, and `sets` are `KEY=VALUE`. `step` rolls the run back first.

    A finished run with no more to do is left as it is.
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
    """A new run that goes on from a checkpoint of `run`, by default the newest."""
    parent = Store(runs).find(run)
    return _submit(plan_fork(parent, amended(parent, sets), Store(runs), run_id, step=step, upgrade=upgrade))


def find(run: str, *, runs: Place = None) -> Handle:
    return Handle(Store(runs).find(run))


def _submit(submission: Submission) -> Handle:
    submission.prepare()
    submission.submit(detach=True)
    return Handle(submission.run)
