"""File operations for forking a run and for rolling one back to an earlier checkpoint."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable

from runner.runs.attempt import Attempt
from runner.runs.checkpoints import COMMIT, Checkpoint, step_of
from runner.runs.journal import Journal
from runner.runs.metrics import START_MARK
from runner.runs.run import ROLLED_BACK, Run
from runner.storage import Location

_SHARED_FOLDERS = ("frozen", "encoders")
"""The folders that all checkpoints of a run depend on."""


def copy_into_fork(parent: Run, step: int, attempt: Attempt) -> None:
    """Copy the parent's checkpoint and metrics up to `step` into a new run, which then no longer needs the parent."""
    fork, checkpoint = Run(attempt.run_folder), parent.checkpoint(step)
    for name in _SHARED_FOLDERS:
        _copy_folder(parent.folder / name, fork.folder / name)
    # No manifest reproduces a fork, so clear the stage key: it must never be reused as an earlier stage.
    attempt.write("inputs", parent.last_written("inputs") | {"stage": None})
    for name in ("index", "choices"):
        attempt.write(name, parent.last_written(name))
    _start_at(attempt, parent, step, itertools.chain([{START_MARK: 0}], parent.metric_log().up_to(step)))
    copy, files = fork.checkpoints.at(step), {}
    for name, entry in checkpoint.files.items():
        files[new_name := f"attempt{attempt.number}-{name.partition('-')[2]}"] = entry
        (checkpoint.folder / name).copy_to(copy.folder / new_name)
    copy.commit(attempt, files)


def later_checkpoints(run: Run, step: int) -> list[Checkpoint]:
    """Return the checkpoints after `step`, oldest first."""
    return [checkpoint for checkpoint in reversed(run.checkpoints.committed()) if checkpoint.step > step]


def rolled_back_folder(attempt: Attempt) -> Location:
    """Return the folder in which a rollback after this attempt keeps the discarded checkpoints."""
    return attempt.run_folder / ROLLED_BACK / f"attempt-{attempt.number}"


def set_aside(run: Run, step: int, previous: Attempt) -> None:
    """Back up the checkpoints, samples and evaluations after `step`, ahead of a rollback.

    The backup has the layout of a run, so `fork`, `sample` and `export` accept its URI.
    """
    later, copy = later_checkpoints(run, step), rolled_back_folder(previous)
    if later:
        paths = [f"checkpoints/{checkpoint.folder.name}" for checkpoint in later]
        for path in (*_SHARED_FOLDERS, *paths, *_later_results(run, step), "attempts"):
            _copy_folder(run.folder / path, copy / path)


def roll_back(run: Run, step: int, attempt: Attempt) -> None:
    """Delete the checkpoints, samples and evaluations after `step`. `attempt` must already own the run.

    The latest checkpoint is deleted last, so a rollback that is interrupted before then does not change where the run
    resumes.
    """
    for checkpoint in later_checkpoints(run, step):
        attempt.require_ownership()
        checkpoint.remove()
    _start_at(attempt, run, step, [{START_MARK: step}])
    for path in _later_results(run, step):
        (run.folder / path).remove()


def _later_results(run: Run, step: int) -> list[str]:
    """Return the sample and evaluation folders after `step`, relative to the run's folder."""
    return [
        f"{folder.name}/{name}"
        for folder in (run.samples, run.evaluations)
        for name in folder.names()
        if (step_of(name) or 0) > step
    ]


def _start_at(attempt: Attempt, source: Run, step: int, records: Iterable[dict[str, object]]) -> None:
    """Write an attempt's initial progress and metrics, before its workers start."""
    steps = attempt.spec.manifest.train.steps or source.last_written("progress").get("steps", step)
    attempt.write("progress", {"step": step, "steps": steps, "checkpoint": step, "metrics": source.last_logged(step)})
    journal = Journal(attempt.folder / "metrics", ".jsonl")
    journal.extend(map(json.dumps, records))
    journal.flush(durable=True)


def _copy_folder(source: Location, target: Location) -> None:
    """Copy a folder, with the commit files last, so that a partial copy never looks like a complete checkpoint."""
    for path in sorted(source.sizes(), key=lambda path: path.endswith(COMMIT)):
        if not path.endswith(".tmp"):
            (source / path).copy_to(target / path)
