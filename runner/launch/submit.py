"""Validates and submits a `launch`, `resume` or `fork`. Every error that can be found early is raised first."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

from runner import credentials
from runner.data.sources.reading import look_over
from runner.errors import Exit, RunnerError, UserError
from runner.launch import inputs, observe, resuming, script_resuming, secrets
from runner.launch.adapter_settings import completed_from_file
from runner.launch.containers import image_may_have
from runner.launch.script_folder import PackedFolder, pack
from runner.manifest.changes import differences, refuse_unless_allowed
from runner.manifest.fields import path_settings
from runner.manifest.resolve import amend
from runner.manifest.runspec import RunSpec
from runner.plugin import Image, Job, JobHandle, Manifest
from runner.plugin.config import registry
from runner.plugin.config.launch import Launch
from runner.plugin.config.spec import Change
from runner.runs import branching
from runner.runs.attempt import Attempt, Health
from runner.runs.probe import require_usable
from runner.runs.run import Run
from runner.runs.store import Store

_EXTRAS = {"wandb": "wandb", "mlflow": "mlflow-skinny"}
"""The package to install for each tracker that the image lacks."""


@dataclass
class Submission:
    """A new attempt of a run. Call `check`, then `render` for a dry run, or `prepare` and `submit` to start it."""

    run: Run
    spec: RunSpec
    previous: Attempt | None = None
    step: int | None = None
    """The step of the checkpoint to resume from."""
    allow_change: bool = False
    kept_image: Image | None = None
    """The image of the run's earlier attempts, if this attempt must use it too."""
    notes: list[str] = field(default_factory=list)
    forked_from: Run | None = None
    rolls_back: bool = False
    folder: PackedFolder | None = None
    """A script's folder, if this attempt sends one instead of using the run's stored copy."""

    def __post_init__(self) -> None:
        self._origin = self.forked_from or self.run
        self.secrets = secrets.recover(self._origin, self.spec)
        with secrets.exported(self.secrets):
            self.spec, extracted = secrets.withhold(secrets.revealed(self.spec))
        self.secrets |= extracted
        if moved := [name for name in extracted if not credentials.PLACEHOLDER.match(name)]:
            keys = ", ".join(f"launch.env.{name}" for name in moved)
            self.notes.append(f"Note: these look secret, so they are not stored: {keys}")
        self.launcher = self.spec.manifest.launch.launcher.build()
        stages = [self.spec] if self.step else self.spec.stages()
        self.job = Job(self.run.attempt_after(self.previous), [stage.manifest for stage in stages], bool(self.step))
        self._handle: JobHandle = {}
        self._image: Image | None = None

    def check(self) -> Submission:
        """Run all checks that are possible on this machine, and report their errors together."""
        store, errors = Store(self.run.folder.parent.uri), []

        @contextlib.contextmanager
        def collecting_errors() -> Iterator[None]:
            try:
                with secrets.exported(self.secrets):
                    yield
            except UserError as error:
                errors.append(credentials.redact(str(error)))

        with collecting_errors():
            self.notes += self.launcher.check(self.job)
        if script := self.spec.script:
            with collecting_errors():
                secrets.require_secrets(self.job.manifest)
            if not self.previous:
                with collecting_errors():
                    self.folder = pack(script, store.folder)
                    self.notes += self.folder.notes
        else:
            for stage in self.job.stages:
                with collecting_errors():
                    self._check_stage(stage, store)
            if not (errors or self.step):
                with collecting_errors():
                    self._complete_lora()
        if errors:
            raise UserError("\n".join(dict.fromkeys(errors)))
        return self

    def render(self) -> str:
        """Return what would be submitted, with secrets redacted."""
        with secrets.exported(self.secrets):
            return credentials.redact(self.launcher.render(self.job, self.kept_image))

    def prepare(self) -> None:
        """Connect to the scheduler and get the image ready, which may build it. The run is not modified yet."""
        if not (self.previous or self.forked_from):
            require_usable(self.run.folder.parent)
        with secrets.exported(self.secrets):
            handle, self._image = self.launcher.prepare(self.job, self.kept_image)
        self._handle = {"on": self.spec.manifest.launch.on, "id": self.job.name, **handle}
        if self._image:
            self.notes.append(f"Image {self._image.digest or self._image.name}")
        elif self.kept_image:
            self.notes.append(f"Note: the run continues in the installed runner, not its image {self.kept_image.name}.")

    def submit(self, *, detach: bool) -> Attempt:
        """Open the attempt and start its job, then remove the previous attempt's job."""
        attempt = self.open_attempt(self._handle)
        try:
            with secrets.exported(self.secrets):
                self.launcher.submit(self.job, self._handle, self._image, detach=detach)
        except RunnerError as error:
            attempt.report(Health("failed", credentials.redact(str(error)), Exit.FAILED))
            raise
        if self.previous:
            observe.clean_up(self.previous, entirely=True)
        return attempt

    def open_attempt(self, job: JobHandle | None) -> Attempt:
        """Create or take over the run, open a new attempt, and put the checkpoint to resume from in place."""
        step, parent = self.step or 0, self.forked_from
        if self.rolls_back and self.previous:
            branching.set_aside(self.run, step, self.previous)
        attempt = self.run.start_after(
            self.previous,
            self.spec,
            job=job,
            image=self._image and asdict(self._image),
            allow_change=self.allow_change,
            fork=parent and {"run": parent.folder.uri, "step": step},
            plain_urls=self._image_needs_plain_urls(),
            code=self._store_folder() if self.spec.script else None,
        )
        if self.rolls_back:
            with attempt.copying():
                branching.roll_back(self.run, step, attempt)
        elif parent:
            try:
                with attempt.copying():
                    branching.copy_into_fork(parent, step, attempt)
            except BaseException:
                self.run.folder.remove()
                raise
        return attempt

    def _store_folder(self) -> dict[str, str]:
        """Store the script's folder before the attempt that needs it exists, and return the attempt's record of it."""
        if self.folder is None:
            return self.run.latest().record["code"]
        file = f"attempts/{self.job.attempt.number}/code-{self.folder.digest[:16]}.tar"
        (self.run.folder / file).write(self.folder.archive, durable=True)
        return {"file": file, "digest": self.folder.digest}

    def _image_needs_plain_urls(self) -> bool:
        """Return whether the pinned image is of a release that stored credentials in URLs, not placeholders."""
        return bool(self._image and self.kept_image and credentials.split(self._origin.latest().record["spec"])[1])

    def _complete_lora(self) -> None:
        """Take the open `[lora]` keys from `init.from`, unless only the nodes see the files. Then node 0 does it."""
        first = self.job.stages[0]
        if not any(
            self.launcher.nodes_alone_see(uri) for t in (first.init, first.model) for _, uri in path_settings(t)
        ):
            self.spec, notes = completed_from_file(self.spec)
            self.job = replace(self.job, stages=[stage.manifest for stage in self.spec.stages()])
            self.notes += notes

    def _check_stage(self, stage: Manifest, store: Store) -> None:
        secrets.require_secrets(stage)
        _require_trackers(stage, self.job.manifest.launch)
        gpus, last = self.job.manifest.resources.gpu_count(self.job.manifest), self.job.manifest
        if last.launch.on not in ("local", "external") and stage.resources.gpu_count(stage) > gpus:
            raise UserError(f"The stage {stage.name} needs more GPUs than {last.name}, whose [resources] the job has.")
        if unseen := [uri for _, uri in path_settings(stage.data) if self.launcher.nodes_alone_see(uri)]:
            self.notes.append(f"Note: {unseen[0]} is not on this machine, so only the job can check it.")
        elif self.step:
            summary = inputs.index_data(stage, self.run.cache)
            self.notes += inputs.check_data_changes(
                self._origin, stage, summary, self.run.cache, allowed=self.allow_change
            )
        else:
            look_over(stage.data, stage.model.columns())
        if stage.init and not (self.step or stage.init.is_stage or self.launcher.nodes_alone_see(stage.init.source)):
            inputs.describe_init_source(stage, store)
        if stage.helper_adapter and not (self.step or self.launcher.nodes_alone_see(stage.helper_adapter.source)):
            inputs.helper_file(stage)


def _require_trackers(stage: Manifest, launch: Launch) -> None:
    for name in stage.log.trackers:
        library = registry.lookup("tracker", name).library
        if launch.on in ("compose", "kubernetes"):
            if name in _EXTRAS and not image_may_have(launch, library):
                raise UserError(f'log.trackers: the image lacks {library}. Add "{_EXTRAS[name]}" to launch.packages.')
        elif importlib.util.find_spec(library) is None:
            raise UserError(f"log.trackers: {library} is not installed. Run: pip install {_EXTRAS.get(name, library)}")


def plan_launch(spec: RunSpec, store: Store, run_id: str | None = None) -> Submission:
    """Return the checked submission for a new run."""
    return Submission(store.new_run(spec.manifest.name, run_id), spec).check()


def amended(run: Run, sets: Sequence[str], set_all: Sequence[str] = ()) -> RunSpec:
    """Return the run's spec with overrides applied. Earlier stages are included only until it has a checkpoint."""
    return amend(run.latest().spec, sets, set_all, stages=not run.checkpoints.committed())


def plan_resume(
    run: Run, spec: RunSpec, *, allow_change: bool = False, upgrade: bool = False, step: int | None = None
) -> Submission | None:
    """Return the checked submission that resumes a run, or None if it has finished and `spec` does not extend it.

    With `step`, the run is rolled back to that checkpoint.
    """
    previous = run.latest()
    observe.require_ended(run, previous)
    require_usable(run.folder.parent)
    if step is not None:
        run.require_not_script("--step")
    if previous.is_script or spec.script:
        return _plan_script_resume(run, spec, allow_change=allow_change, upgrade=upgrade)
    old, new = previous.spec.manifest, spec.manifest
    changes, start = differences(old, new), resuming.starting_step(run, step, new)
    # A run that has never saved starts from scratch, so any setting may change.
    if start:
        refuse_unless_allowed(changes, run.reference, allow_change=allow_change)
    if resuming.has_nothing_to_do(run, start, changes):
        return None
    notes = resuming.change_notes(changes, old, new, start or 0)
    rolls_back = step is not None and (step < run.status()["step"] or bool(branching.later_checkpoints(run, step)))
    if rolls_back and step:
        notes += [f"Rolling back to step {step}.", *resuming.later_change_notes(run, step, changes)]
        if later := ", ".join(str(checkpoint.step) for checkpoint in branching.later_checkpoints(run, step)):
            restore_command = Run(branching.rolled_back_folder(previous)).command("fork")
            notes.append(
                f"The checkpoints of step {later} are set aside until runner gc. Get them back with: {restore_command}"
            )
    image = None if upgrade else resuming.image_to_keep(run, new)
    return Submission(run, spec, previous, start, allow_change, image, notes, rolls_back=rolls_back).check()


def _plan_script_resume(run: Run, spec: RunSpec, *, allow_change: bool, upgrade: bool) -> Submission | None:
    """Like `plan_resume`. A finished script runs again only with other arguments or with `upgrade`."""
    previous = run.latest()
    if not (spec.script and previous.is_script):
        raise UserError(f"{run.id} cannot change between a [script] and a [model]. Launch a new run.")
    changes = differences(previous.spec.manifest, spec.manifest)
    is_same = not upgrade and all(change.change is Change.OPERATIONAL for change in changes)
    if is_same and previous.health().state == "finished":
        return None
    script_resuming.require_allowed(run, changes, allow_change=allow_change, upgrade=upgrade)
    folder, notes = script_resuming.changed_folder(run, spec.script, changes, upgrade=upgrade)
    notes = [*(f"Changed {change}" for change in changes), *notes, script_resuming.RESUME_NOTE]
    image = None if upgrade else resuming.image_to_keep(run, spec.manifest)
    return Submission(run, spec, previous, None, allow_change, image, notes, folder=folder).check()


def plan_fork(
    parent: Run,
    spec: RunSpec,
    store: Store,
    run_id: str | None = None,
    *,
    step: int | None = None,
    upgrade: bool = False,
) -> Submission:
    """Return the checked submission for a new run that starts at the parent's checkpoint. The parent may be live."""
    parent.require_not_script("A fork")
    run, old, new = store.new_run(spec.manifest.name, run_id), parent.latest().spec.manifest, spec.manifest
    require_usable(store.folder)
    start = resuming.starting_step(parent, step, new) or parent.checkpoint().step
    refuse_unless_allowed(changes := differences(old, new), parent.reference, allow_change=True)
    notes = [f"Forking {parent.id} at step {start}.", *resuming.change_notes(changes, old, new, start)]
    notes += resuming.later_change_notes(parent, start, changes)
    if resuming.has_nothing_to_do(parent, start, changes):
        notes.append(
            f"That is its last step, so the fork is a copy. To train more, raise {resuming.length_key(parent)}."
        )
    image = None if upgrade else resuming.image_to_keep(parent, new)
    return Submission(run, spec, None, start, True, image, notes, forked_from=parent).check()
