"""progress.json in words, for the log and for the progress bar alike."""

import re
from datetime import timedelta
from typing import Any

STEP_LINE = re.compile(r"step \d+/\d+  loss ")


def step_line(progress: dict[str, Any]) -> str:
    return f"step {progress['step']}/{progress['steps']}  {figures(progress)}"


def figures(progress: dict[str, Any]) -> str:
    if not (metrics := progress["metrics"]):
        return ""
    loss = "not finite" if metrics["loss"] is None else f"{metrics['loss']:.4f}"
    speed = metrics["steps_per_second"]
    pace = f"{speed:.1f} steps/s" if speed >= 1 else f"{1 / speed:.1f} s/step"
    left = timedelta(seconds=min(round((progress["steps"] - progress["step"]) / speed), 10**12))
    skipped = f"  {metrics['skipped_steps']} skipped" if metrics["skipped_steps"] else ""
    return f"loss {loss}  lr {metrics['lr']:.2e}  {pace}  {left} left{skipped}"
