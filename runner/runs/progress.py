"""Formats the contents of progress.json for the log and the progress bar."""

import re
from datetime import timedelta
from typing import Any

STEP_LINE = re.compile(r"step \d+/\d+  loss ")


def loss_text(loss: float) -> str:
    """Format a loss with four decimals, or in scientific notation if it is very large."""
    return f"{loss:.4f}" if abs(loss) < 1e6 else f"{loss:.3e}"


def step_line(progress: dict[str, Any]) -> str:
    """Return the log line for a step. It matches `STEP_LINE` once the step has metrics."""
    return f"step {progress['step']}/{progress['steps']}  {metrics_text(progress)}"


def metrics_text(progress: dict[str, Any], *, brief: bool = False) -> str:
    """Format the loss, learning rate, speed and remaining time. `brief` omits the learning rate and the speed."""
    if not (metrics := progress["metrics"]):
        return ""
    loss = "not finite" if metrics["loss"] is None else loss_text(metrics["loss"])
    speed = metrics["steps_per_second"]
    speed_text = f"{speed:.1f} steps/s" if speed >= 1 else f"{1 / speed:.1f} s/step"
    left = timedelta(seconds=min(round(max(0, progress["steps"] - progress["step"]) / speed), 10**12))
    skipped = f"  {metrics['skipped_steps']} skipped" if metrics["skipped_steps"] else ""
    if brief:
        return f"loss {loss}  {left} left{skipped}"
    return f"loss {loss}  lr {metrics['lr']:.2e}  {speed_text}  {left} left{skipped}"
