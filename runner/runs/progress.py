"""progress.json in words, for the log and for the progress bar alike."""

import re
from datetime import timedelta
from typing import Any

STEP_LINE = re.compile(r"step \d+/\d+  loss ")


def loss_text(loss: float) -> str:
    return f"{loss:.4f}" if abs(loss) < 1e6 else f"{loss:.3e}"


def step_line(progress: dict[str, Any]) -> str:
    return f"step {progress['step']}/{progress['steps']}  {figures(progress)}"


def figures(progress: dict[str, Any], *, brief: bool = False) -> str:
    """`brief` leaves out the learning rate and the speed."""
    if not (metrics := progress["metrics"]):
        return ""
    loss = "not finite" if metrics["loss"] is None else loss_text(metrics["loss"])
    speed = metrics["steps_per_second"]
    pace = f"{speed:.1f} steps/s" if speed >= 1 else f"{1 / speed:.1f} s/step"
    left = timedelta(seconds=min(round(max(0, progress["steps"] - progress["step"]) / speed), 10**12))
    skipped = f"  {metrics['skipped_steps']} skipped" if metrics["skipped_steps"] else ""
    if brief:
        return f"loss {loss}  {left} left{skipped}"
    return f"loss {loss}  lr {metrics['lr']:.2e}  {pace}  {left} left{skipped}"
