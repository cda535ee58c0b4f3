"""Checks and notes for `resume` and `fork`, before a run continues from a checkpoint."""

from __future__ import annotations

from runner.errors import UserError, listing
from runner.manifest.changes import LENGTH_KEYS, Difference, differences
from runner.plugin import MAIN, Image, Manifest
from runner.plugin.config.spec import Change
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, CorruptCheckpoint
from runner.runs.run import Run

_IMAGE_INPUTS = ("base_image", "packages")


def starting_step(run: Run, requested: int | None, new: Manifest) -> int | None:
    """Return the step of the requested checkpoint, or else of the newest valid one. None if the run has never saved."""
    try:
        step = (
            run.newest_valid(_step_if_complete)[0] if requested is None else _step_if_valid(run.checkpoint(requested))
        )
    except CorruptCheckpoint as error:
        raise UserError(f"{error}. Restore it, or choose another --step.") from error
    if step and new.train.steps and new.train.steps < step:
        raise UserError(f"train.steps is {new.train.steps}, but {run.id} is at step {step} already.")
    return step


def _step_if_complete(checkpoint: Checkpoint) -> int:
    checkpoint.check_sizes()
    return checkpoint.step


def _step_if_valid(checkpoint: Checkpoint) -> int:
    """Verify a checkpoint, and return its step.

    In an object store only sizes are checked, to avoid downloading it here. The workers verify the checksums.
    """
    for name in checkpoint.files if checkpoint.folder.is_local else ():
        checkpoint.read(name)
    return _step_if_complete(checkpoint)


def has_nothing_to_do(run: Run, step: int | None, changes: list[Difference]) -> bool:
    """Return whether `step` is a finished run's last step, and the changes do not extend the run.

    In that case, raise for changes that would have no effect.
    """
    is_last = run.latest().health().state == "finished" and step == run.status()["step"]
    if not is_last or any(change.key in LENGTH_KEYS for change in changes):
        return False
    if any(change.change is not Change.OPERATIONAL for change in changes):
        raise UserError(f"{run.id} has finished, so these settings would do nothing. Raise {length_key(run)} too.")
    return True


def length_key(run: Run) -> str:
    """Return the manifest key that sets this run's length."""
    return "train.steps" if run.latest().spec.manifest.train.steps else "train.epochs"


def image_to_keep(run: Run, new: Manifest) -> Image | None:
    """Return the image that the run is pinned to. None if it has none, or if `launch.image` has changed."""
    last = next((attempt for attempt in reversed(run.attempts()) if attempt.record["image"]), None)
    if last is None or last.spec.manifest.launch.image != new.launch.image:
        return None
    changed = {change.key for change in differences(last.spec.manifest, new)}
    if keys := [f"launch.{key}" for key in _IMAGE_INPUTS if f"launch.{key}" in changed]:
        raise UserError(f"A run keeps its image, so {' and '.join(keys)} would do nothing. Add --upgrade.")
    return Image(**last.record["image"])


def change_notes(changes: list[Difference], old: Manifest, new: Manifest, step: int) -> list[str]:
    """Return notes for the user on the changed settings and their effects."""
    notes = [f"Changed {change}" for change in changes]
    if old.train.steps and new.train.steps and old.train.steps != new.train.steps:
        old_lr, new_lr = (
            m.trained_networks()[MAIN].optimizer.lr * m.schedule.factor(step, m.train.steps or 1) for m in (old, new)
        )
        effect = (
            f"the learning rate at step {step} goes from {old_lr:.3g} to {new_lr:.3g}"
            if old_lr != new_lr
            else "the learning rate is unchanged"
        )
        notes.append(f"The {new.schedule.type} schedule now spans {new.train.steps} steps: {effect}.")
    if old.train.micro_batch != new.train.micro_batch:
        notes.append("Samples and their noise stay the same; random draws made per micro-batch depend on its size.")
    return notes


def later_change_notes(run: Run, step: int, changes: list[Difference]) -> list[str]:
    """Return a note on settings that were changed after the checkpoint at `step` was saved.

    A run continues with its latest settings, which may differ from those that an earlier checkpoint was trained with.
    """
    at_step = Attempt(run.folder, run.checkpoints.at(step).attempt_number).spec.manifest
    requested = {change.key for change in changes}
    since = [
        str(change)
        for change in differences(at_step, run.latest().spec.manifest)
        if change.key not in requested and (change.change is not Change.OPERATIONAL or change.key in LENGTH_KEYS)
    ]
    return [f"These were changed after step {step} was saved, and stay changed:\n{listing(since)}"] if since else []
