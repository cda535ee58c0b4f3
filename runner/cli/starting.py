"""Submits a run, or all runs of a sweep, and follows their output."""

from __future__ import annotations

import shlex
import sys

from runner.cli.follow import follow, report_outcome
from runner.errors import Exit, UserError
from runner.launch import observe
from runner.launch.adapter_settings import completed_like
from runner.launch.submit import Submission, plan_launch
from runner.manifest.changes import defining_settings
from runner.manifest.runspec import RunSpec
from runner.processes import StopFlag
from runner.runs.attempt import Attempt
from runner.runs.comparison import differing
from runner.runs.store import Store


def start(submission: Submission, detach: bool) -> int:
    """Submit a run, follow it to its end unless `detach` is set, and return the exit code."""
    _prepare(submission, detach)
    stop = StopFlag().listen()
    attempt = submission.submit(detach=detach)
    if detach:
        print(submission.run.id)
        return Exit.FINISHED
    return _follow(submission, attempt, stop)


def print_dry_run(submissions: list[Submission]) -> None:
    """Print what would be submitted to standard output, and the notes to standard error."""
    for note in dict.fromkeys(note for submission in submissions for note in submission.notes):
        print(note, file=sys.stderr)
    print(*(submission.render() for submission in submissions), sep="\n---\n")


def start_sweep(specs: list[RunSpec], store: Store, run_id: str | None, *, detach: bool, dry_run: bool) -> int:
    """Submit the runs of a sweep, skipping those that already exist, and return the exit code.

    On this machine they run one after another. A cluster scheduler receives them all at once.
    """
    sequential = specs[0].manifest.launch.on in ("local", "compose")
    if sequential and detach:
        raise UserError("On one machine a sweep's runs are sequential, so --detach cannot be used. Use nohup or tmux.")
    prefix = run_id or store.new_run(specs[0].manifest.name).id
    settings, todo = differing([spec.manifest for spec in specs]), []
    for number, spec in enumerate(specs):
        run = store.run(f"{prefix}-{number + 1:0{len(str(len(specs)))}}")
        first = run.attempts()[0].spec if run.attempts() else None
        if first and defining_settings(first.manifest) == defining_settings(completed_like(spec, first).manifest):
            print(f"{run.id} exists already, and is {observe.health_of(run.latest()).state}.", file=sys.stderr)
        else:
            todo.append(plan_launch(spec, store, run.id))
            swept_values = ", ".join(f"{key} = {values[number]}" for key, values in settings.items())
            todo[-1].notes.append(f"Run {number + 1} of {len(specs)}: {swept_values}")
    if dry_run:
        print_dry_run(todo)
        return Exit.FINISHED

    stop, codes, submitted = StopFlag().listen(), [], []
    for submission in todo:
        if not stop.requested:
            _prepare(submission, detach)
            attempt = submission.submit(detach=detach)
            if detach:
                print(submission.run.id)
            elif sequential:
                codes.append(_follow(submission, attempt, stop))
            else:
                submitted.append((submission, attempt))
    codes += [_follow(submission, attempt, stop) for submission, attempt in submitted]
    if stop.requested:
        print(f"To start the sweep's other runs, launch it again with --run-id {prefix}", file=sys.stderr)
        return Exit.STOPPED
    where = store.run(prefix).store_option
    print(f"Compare them with: {shlex.join(['runner', 'ls', prefix, '--metric', 'loss', *where])}", file=sys.stderr)
    return min(filter(None, codes), default=Exit.FINISHED)


def _prepare(submission: Submission, detach: bool) -> None:
    submission.prepare()
    where = f"Run {submission.run.id}, in {submission.run.folder}"
    print(*submission.notes, where, sep="\n", file=sys.stderr if detach else sys.stdout)


def _follow(submission: Submission, attempt: Attempt, stop: StopFlag) -> int:
    """Follow a submitted run to its end, forwarding a stop signal to it, and return the exit code."""

    def forward_stop() -> None:
        if not submission.launcher.interrupt():
            observe.ask_to_stop(submission.run)

    follow(attempt, stop=stop, on_stop=forward_stop)
    return report_outcome(submission.run)
