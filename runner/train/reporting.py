"""Rank 0's account of the run: metrics, progress and log lines. A thread does the writing."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Sequence
from typing import Any

from runner.runs.attempt import Attempt
from runner.runs.journal import Journal
from runner.runs.progress import loss_text, step_line
from runner.runs.run import START_MARK


class Reporter:
    def __init__(self, attempt: Attempt, done: int, steps: int, earlier_metrics: dict[str, Any]) -> None:
        self._attempt = attempt
        self._journal = Journal(attempt.folder / "metrics", ".jsonl")
        self._journal.append(json.dumps({START_MARK: done}))
        self._progress = {"step": done, "steps": steps, "checkpoint": done or None, "metrics": earlier_metrics}
        self._written: dict[str, Any] = {}
        self._flushing = threading.Lock()

    def stepped(self, done: int) -> None:
        self._progress["step"] = done

    def log_step(self, done: int, metrics: dict[str, float]) -> None:
        self._progress["metrics"] = self._record(done, metrics)
        print(step_line(self._progress))

    def log_evaluation(self, done: int, metrics: dict[str, float], also_shown: Sequence[str] = ()) -> None:
        self._record(done, metrics)
        others = "".join(f", {name} {metrics[f'eval/{name}']:.4g}" for name in also_shown)
        print(f"Held-out loss at step {done}: {loss_text(metrics['eval/loss'])}{others}")

    def note(self, **facts: Any) -> None:
        """Further entries of progress.json."""
        self._progress.update(facts)

    def saved(self, step: int) -> None:
        self._progress["checkpoint"] = step
        self.flush()

    def flush(self, *, durable: bool = False) -> None:
        with self._flushing:
            self._journal.flush(durable=durable)
            if (progress := dict(self._progress)) != self._written:
                self._attempt.write("progress", progress, durable=False)
                self._written = progress

    def _record(self, done: int, metrics: dict[str, float]) -> dict[str, Any]:
        # JSON has no NaN.
        record = {"step": done, **{key: value if math.isfinite(value) else None for key, value in metrics.items()}}
        self._journal.append(json.dumps(record))
        return record
