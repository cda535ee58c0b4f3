"""Copies checkpoints between timelines: into a fork, or out of the way of a rollback."""

from __future__ import annotations

import json
from collections.abc import Iterable

from runner.runs.attempt import Attempt
from runner.runs.checkpoints import COMMIT, Checkpoint
from runner.runs.journal import Journal
from runner.runs.run import ROLLED_BACK, START_MARK, Run
from runner.storage import Location

_SHARED = ("frozen", "encoders")
"""The folders that every checkpoint of a run needs."""


def copy_into_fork(parent: Run, step: int, attempt: Attempt) -> None:
    """Give a new run's first attempt the parent's checkpoint and history, so that it never needs the parent again."""
    fork, checkpoint = Run(attempt.run_folder), parent.checkpoint(step)
    for name in _SHARED:
        _copy_folder(parent.folder / name, fork.folder / name)
    # A fork equals no run that a manifest would give, so it is never reused as a stage.
    attempt.write("inputs", parent.last_written("inputs") | {"stage": None})
    for name in ("index", "choices"):
        attempt.write(name, parent.last_written(name))
    _start_at(attempt, parent, step, [{START_MARK: 0}, *(r for r in parent.metrics() if r["step"] <= step)])
    copy, files = fork.checkpoints.at(step), {}
    for name, entry in checkpoint.files.items():
        files[own := f"attempt{attempt.number}-{name.partition('-')[2]}"] = entry
        (checkpoint.folder / name).copy_to(copy.folder / own)
    copy.commit(attempt, files)


def later_checkpoints(run: Run, step: int) -> list[Checkpoint]:
    """Oldest first."""
    return [checkpoint for checkpoint in reversed(run.checkpoints.committed()) if checkpoint.step > step]


def rolled_back_folder(attempt: Attempt) -> Location:
    """Where the rollback that follows this attempt keeps what it abandons."""
    return attempt.run_folder / ROLLED_BACK / f"attempt-{attempt.number}"


def set_aside(run: Run, step: int, previous: Attempt) -> None:
    """Copy what lies after this step. The copy is laid out as a run, so `fork`, `sample` and `export` take its URI."""
    later, copy = later_checkpoints(run, step), rolled_back_folder(previous)
    if later:
        paths = [f"checkpoints/{checkpoint.folder.name}" for checkpoint in later]
        for path in (*_SHARED, *paths, *_later_results(run, step), "attempts"):
            _copy_folder(run.folder / path, copy / path)


def roll_back(run: Run, step: int, attempt: Attempt) -> None:
    """Remove what lies after this step, once `attempt` owns the run.

    The newest checkpoint goes last: a rollback that is interrupted before has not happened.
    """
    for checkpoint in later_checkpoints(run, step):
        attempt.require_ownership()
        checkpoint.remove()
    _start_at(attempt, run, step, [{START_MARK: step}])
    for path in _later_results(run, step):
        (run.folder / path).remove()


def _later_results(run: Run, step: int) -> list[str]:
    return [
        f"{folder.name}/{name}"
        for folder in (run.samples, run.evaluations)
        for name in folder.names()
        if name.removeprefix("step-").isdecimal() and int(name.removeprefix("step-")) > step
    ]


def _start_at(attempt: Attempt, source: Run, step: int, records: Iterable[dict[str, object]]) -> None:
    """Write the progress and metrics that an attempt has before its workers start."""
    steps = attempt.spec.manifest.train.steps or source.last_written("progress").get("steps", step)
    attempt.write("progress", {"step": step, "steps": steps, "checkpoint": step, "metrics": source.last_logged(step)})
    journal = Journal(attempt.folder / "metrics", ".jsonl")
    for record in records:
        journal.append(json.dumps(record))
    journal.flush(durable=True)


def _copy_folder(source: Location, target: Location) -> None:
    for path in sorted(source.sizes(), key=lambda path: path.endswith(COMMIT)):
        if not path.endswith(".tmp"):
            (source / path).copy_to(target / path)
