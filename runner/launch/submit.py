"""`launch` and `resume` up to the point of submitting: all that can be refused is refused before anything starts."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from runner.data.sources.reading import look_over
from runner.errors import Exit, RunnerError, UserError
from runner.launch import inputs, observe
from runner.launch.image import Image
from runner.launch.launcher import Handle, Job
from runner.manifest import registry
from runner.manifest.changes import Difference, differences, refuse_unless_allowed
from runner.manifest.kinds import MAIN
from runner.manifest.placement import Launch
from runner.manifest.resolve import amend
from runner.manifest.runspec import RunSpec
from runner.manifest.schema import Manifest
from runner.manifest.spec import Change, places
from runner.runs.attempt import Attempt, Health
from runner.runs.checkpoints import Checkpoint
from runner.runs.run import Run
from runner.runs.store import Store

_IMAGE_INPUTS = ("base_image", "packages")
_EXTRAS = {"wandb": "wandb", "mlflow": "mlflow-skinny"}


@dataclass
class Submission:
    run: Run
    spec: RunSpec
    previous: Attempt | None = None
    step: int | None = None
    """Of the checkpoint to go on from."""
    allow_change: bool = False
    kept_image: Image | None = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.launcher = self.spec.manifest.launch.launcher.build()
        stages = [self.spec] if self.step else self.spec.stages()
        self.job = Job(self.run.attempt_after(self.previous), [stage.manifest for stage in stages], bool(self.step))
        self._handle: Handle = {}
        self._image: Image | None = None

    def check(self) -> Submission:
        """All that can be known from this machine, at once."""
        store, mistakes = Store(self.run.folder.parent.uri), []
        try:
            self.notes += self.launcher.check(self.job)
        except UserError as error:
            mistakes.append(str(error))
        for stage in self.job.stages:
            try:
                self._check_stage(stage, store)
            except UserError as error:
                mistakes.append(str(error))
        if mistakes:
            raise UserError("\n".join(dict.fromkeys(mistakes)))
        return self

    def render(self) -> str:
        return self.launcher.render(self.job, self.kept_image)

    def prepare(self) -> None:
        """This may build an image. The run is not touched yet."""
        handle, self._image = self.launcher.prepare(self.job, self.kept_image)
        self._handle = {"on": self.spec.manifest.launch.on, "id": self.job.name, **handle}
        if self._image:
            self.notes.append(f"Image {self._image.digest or self._image.name}")
        elif self.kept_image:
            self.notes.append(f"Note: this goes on in the installed runner, not in its image {self.kept_image.name}.")

    def submit(self, *, detach: bool) -> Attempt:
        image = self._image and asdict(self._image)
        attempt = self.run.start_after(
            self.previous, self.spec, job=self._handle, image=image, allow_change=self.allow_change
        )
        try:
            self.launcher.submit(self.job, self._handle, self._image, detach=detach)
        except RunnerError as error:
            attempt.report(Health("failed", str(error), Exit.FAILED))
            raise
        if self.previous:
            observe.clean_up(self.previous, entirely=True)
        return attempt

    def _check_stage(self, stage: Manifest, store: Store) -> None:
        if missing := [name for name in stage.launch.secrets if name not in os.environ]:
            raise UserError(
                f"launch.secrets names {', '.join(missing)}, which this environment lacks. Export it first."
            )
        _require_trackers(stage, self.job.manifest.launch)
        gpus, last = self.job.manifest.resources.gpu_count(self.job.manifest), self.job.manifest
        if last.launch.on not in ("local", "external") and stage.resources.gpu_count(stage) > gpus:
            raise UserError(f"The stage {stage.name} needs more GPUs than {last.name}, whose [resources] the job has.")
        if unseen := [uri for _, uri in places(stage.data) if self.launcher.nodes_alone_see(uri)]:
            self.notes.append(f"Note: {unseen[0]} is not on this machine, so only the job can check it.")
        elif self.step and not self.allow_change:
            inputs.require_same_data(self.run, stage, inputs.index_data(stage, self.run.cache))
        else:
            look_over(stage.data, stage.model.columns())
        if stage.init and not (self.step or stage.init.is_stage or self.launcher.nodes_alone_see(stage.init.source)):
            inputs.describe_source(stage, store)


def _require_trackers(stage: Manifest, launch: Launch) -> None:
    for name in stage.log.trackers:
        library = registry.lookup("tracker", name).library
        if launch.on in ("compose", "kubernetes"):
            if name in _EXTRAS and not (launch.image or any(library in package for package in launch.packages)):
                raise UserError(f'log.trackers: the image lacks {library}. Add "{_EXTRAS[name]}" to launch.packages.')
        elif importlib.util.find_spec(library) is None:
            raise UserError(f"log.trackers: {library} is not installed. Run: pip install {_EXTRAS.get(name, library)}")


def plan_launch(spec: RunSpec, store: Store, run_id: str | None = None) -> Submission:
    return Submission(store.new_run(spec.manifest.name, run_id), spec).check()


def amended(run: Run, sets: Sequence[str], set_all: Sequence[str] = ()) -> RunSpec:
    """Its earlier stages matter only until it has a checkpoint."""
    return amend(run.latest().spec, sets, set_all, stages=not run.checkpoints.committed())


def plan_resume(run: Run, spec: RunSpec, *, allow_change: bool = False, upgrade: bool = False) -> Submission | None:
    """None if the run has finished and this spec gives it no more to do."""
    previous = run.latest()
    observe.require_ended(run, previous)
    old, new = previous.spec.manifest, spec.manifest
    changes = differences(old, new)
    refuse_unless_allowed(changes, run.id, allow_change=allow_change)
    step, _ = run.newest_sound(_step_if_complete)
    if step and new.train.steps and new.train.steps < step:
        raise UserError(f"train.steps is {new.train.steps}, but {run.id} is at step {step} already.")
    same_length = (old.train.steps, old.train.epochs) == (new.train.steps, new.train.epochs)
    if previous.health().state == "finished" and same_length and step == run.status()["step"]:
        if any(change.change is not Change.OPERATIONAL for change in changes):
            raise UserError(f"{run.id} has finished, so these settings would do nothing. Raise train.steps too.")
        return None
    image = None if upgrade else _image_to_keep(run, new)
    return Submission(run, spec, previous, step, allow_change, image, _notes(changes, old, new, step or 0)).check()


def _step_if_complete(checkpoint: Checkpoint) -> int:
    checkpoint.check_sizes()
    return checkpoint.step


def _image_to_keep(run: Run, new: Manifest) -> Image | None:
    last = next((attempt for attempt in reversed(run.attempts()) if attempt.record["image"]), None)
    if last is None or (old := last.spec.manifest.launch).image != new.launch.image:
        return None
    if changed := [f"launch.{key}" for key in _IMAGE_INPUTS if getattr(old, key) != getattr(new.launch, key)]:
        raise UserError(f"A run keeps its image, so {' and '.join(changed)} would do nothing. Add --upgrade.")
    return Image(**last.record["image"])


def _notes(changes: list[Difference], old: Manifest, new: Manifest, step: int) -> list[str]:
    notes = [f"Changed {change}" for change in changes]
    if old.train.steps and new.train.steps and old.train.steps != new.train.steps:
        was, now = (
            m.trained_networks()[MAIN].optimizer.lr * m.schedule.factor(step, m.train.steps or 1) for m in (old, new)
        )
        effect = (
            f"the rate at step {step} goes from {was:.3g} to {now:.3g}" if was != now else "the rate stays as it is"
        )
        notes.append(f"The {new.schedule.type} schedule now spans {new.train.steps} steps: {effect}.")
    if old.train.micro_batch != new.train.micro_batch:
        notes.append("Samples and their noise stay the same; draws that a micro-batch makes jointly follow its size.")
    return notes
