"""Loads a run's generated samples for the trackers."""

from __future__ import annotations

from runner.plugin import TrackedSample
from runner.runs.checkpoints import step_folder
from runner.runs.run import Run


def samples_at(run: Run, step: int) -> list[TrackedSample]:
    """Return the samples that the run generated at `step`."""
    folder = run.samples / step_folder(step)
    index = (folder / "index.json").read_json() or []
    return [TrackedSample(entry["file"], entry["prompt"], (folder / entry["file"]).read()) for entry in index]
