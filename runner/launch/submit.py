"""`launch` and `resume` up to the point of submitting: all that can be refused is refused before anything starts."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from runner.errors import Exit, RunnerError, UserError
from runner.launch import inputs
from runner.launch.launcher import Launcher, launcher_for
from runner.manifest.changes import Difference, differences, refuse_unless_allowed
from runner.manifest.resolve import amend
from runner.manifest.runspec import RunSpec
from runner.manifest.schema import Manifest
from runner.manifest.spec import Change
from runner.runs.attempt import Attempt, Health
from runner.runs.checkpoints import Checkpoint
from runner.runs.run import Run
from runner.runs.store import Store


@dataclass
class Submission:
    run: Run
    spec: RunSpec
    previous: Attempt | None = None
    allow_change: bool = False
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.launcher: Launcher = launcher_for(self.spec.manifest)

    def render(self) -> str:
        return self.launcher.render(self.run.attempt_after(self.previous), self.spec)

    def submit(self, *, detach: bool) -> Attempt:
        attempt = self.run.start_after(self.previous, self.spec, allow_change=self.allow_change)
        try:
            self.launcher.submit(attempt, detach=detach)
        except RunnerError as error:
            attempt.report(Health("failed", str(error), Exit.FAILED))
            raise
        return attempt


def plan_launch(spec: RunSpec, store: Store, run_id: str | None = None) -> Submission:
    run = store.new_run(spec.manifest.name, run_id)
    mistakes = []
    for stage in spec.stages():
        try:
            _require_secrets(stage.manifest)
            stage.manifest.data.index(stage.manifest.model.columns())
            if stage.parent is None:
                inputs.describe_source(stage.manifest, store)
        except UserError as error:
            mistakes.append(str(error))
    if mistakes:
        raise UserError("\n".join(dict.fromkeys(mistakes)))
    return Submission(run, spec)


def plan_resume(run: Run, sets: Sequence[str] = (), *, allow_change: bool = False) -> Submission | None:
    """None if the run has finished and these settings give it no more to do."""
    previous = run.latest()
    run.require_not_live(previous)
    spec = amend(previous.spec, sets)
    old, new = previous.spec.manifest, spec.manifest
    changes = differences(old, new)
    refuse_unless_allowed(changes, run.id, allow_change=allow_change)
    _require_secrets(new)
    step, _ = run.newest_sound(_step_if_complete)
    if step and new.train.steps and new.train.steps < step:
        raise UserError(f"train.steps is {new.train.steps}, but {run.id} is at step {step} already.")
    same_length = (old.train.steps, old.train.epochs) == (new.train.steps, new.train.epochs)
    if previous.health().state == "finished" and same_length and step == run.status()["step"]:
        if any(change.change is not Change.OPERATIONAL for change in changes):
            raise UserError(f"{run.id} has finished, so these settings would do nothing. Raise train.steps too.")
        return None
    if step and not allow_change:
        inputs.require_same_data(run, inputs.describe_data(new, run.cache))
    else:
        new.data.index(new.model.columns())
    if spec.parent and step is None:
        spec = _with_launch_of(spec, new)
    return Submission(run, spec, previous, allow_change, _notes(changes, old, new, step or 0))


def _step_if_complete(checkpoint: Checkpoint) -> int:
    checkpoint.check_sizes()
    return checkpoint.step


def _with_launch_of(spec: RunSpec, last: Manifest) -> RunSpec:
    """Earlier stages that are still to run do so in the same job, under the same `[launch]`."""
    manifest = spec.manifest.model_copy(update={"launch": last.launch})
    return RunSpec(manifest, spec.parent and _with_launch_of(spec.parent, last))


def _require_secrets(manifest: Manifest) -> None:
    if missing := [name for name in manifest.launch.secrets if name not in os.environ]:
        raise UserError(f"launch.secrets names {', '.join(missing)}, which this environment lacks. Export it first.")


def _notes(changes: list[Difference], old: Manifest, new: Manifest, step: int) -> list[str]:
    notes = [f"Changed {change}" for change in changes]
    if old.train.steps and new.train.steps and old.train.steps != new.train.steps:
        was, now = (m.optimizer.lr * m.schedule.factor(step, m.train.steps or 1) for m in (old, new))
        effect = (
            f"the rate at step {step} goes from {was:.3g} to {now:.3g}" if was != now else "the rate stays as it is"
        )
        notes.append(f"The {new.schedule.type} schedule now spans {new.train.steps} steps: {effect}.")
    if old.train.micro_batch != new.train.micro_batch:
        notes.append("Samples and their noise stay the same; draws that a micro-batch makes jointly follow its size.")
    return notes
