"""Records a run's metrics, progress and log lines on rank 0."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Sequence
from typing import Any

from runner.runs.attempt import Attempt
from runner.runs.journal import Journal
from runner.runs.metrics import START_MARK
from runner.runs.progress import loss_text, step_line


class Reporter:
    """Collects metrics and progress in memory. A background thread calls `flush`, so steps never wait for storage."""

    def __init__(self, attempt: Attempt, *, step: int, total_steps: int, last_metrics: dict[str, Any]) -> None:
        self._attempt = attempt
        self._journal = Journal(attempt.folder / "metrics", ".jsonl")
        self._journal.append(json.dumps({START_MARK: step}))
        self._progress = {"step": step, "steps": total_steps, "checkpoint": step or None, "metrics": last_metrics}
        self._written: dict[str, Any] = {}
        self._flush_lock = threading.Lock()

    def stepped(self, step: int) -> None:
        self._progress["step"] = step

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        self._progress["metrics"] = self._record(step, metrics)
        print(step_line(self._progress))

    def log_evaluation(self, step: int, metrics: dict[str, float], also_shown: Sequence[str] = ()) -> None:
        """Record an evaluation's metrics, and print its loss and the metrics named in `also_shown`."""
        self._record(step, metrics)
        others = "".join(f", {name} {metrics[f'eval/{name}']:.4g}" for name in also_shown)
        print(f"Held-out loss at step {step}: {loss_text(metrics['eval/loss'])}{others}")

    def note(self, **entries: Any) -> None:
        """Add entries to progress.json."""
        self._progress.update(entries)

    def saved(self, step: int) -> None:
        """Record that the checkpoint of this step is committed."""
        self._progress["checkpoint"] = step
        self.flush()

    def flush(self, *, durable: bool = False) -> None:
        """Write the new metrics, and progress.json if it has changed."""
        with self._flush_lock:
            self._journal.flush(durable=durable)
            if (progress := dict(self._progress)) != self._written:
                self._attempt.write("progress", progress, durable=False)
                self._written = progress

    def _record(self, step: int, metrics: dict[str, float]) -> dict[str, Any]:
        # JSON has no NaN.
        record = {"step": step, **{key: value if math.isfinite(value) else None for key, value in metrics.items()}}
        self._journal.append(json.dumps(record))
        return record
