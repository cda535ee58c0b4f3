"""Copies the metrics that a script appends to $RUNNER_METRICS_FILE into the run store."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.runs.attempt import Attempt
from runner.runs.journal import Journal
from runner.runs.metrics import START_MARK


class MetricsRelay:
    """Reads JSON Lines such as `{"step": 10, "loss": 0.5}`, and writes the attempt's metrics and progress."""

    def __init__(self, attempt: Attempt, file: Path, say: Callable[[str], None]) -> None:
        self._attempt, self._file, self._say = attempt, file, say
        self._journal, self._offset = Journal(attempt.folder / "metrics", ".jsonl"), 0
        self._progress: dict[str, Any] = {}
        self._is_stored, self._warned = True, False
        file.touch()

    def poll(self, *, exited: bool = False) -> None:
        """Store the lines that were completed since the last call. Once the script has `exited`, that is all lines."""
        with self._file.open("rb") as stream:
            stream.seek(self._offset)
            lines = stream.read().split(b"\n")
        for line in lines if exited else lines[:-1]:
            self._offset += len(line) + 1
            if line.strip():
                self._add(line)
        if not self._is_stored and self._attempt.exists():
            self._journal.flush()
            self._attempt.write("progress", self._progress, durable=False)
            self._is_stored = True

    def _add(self, line: bytes) -> None:
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not (isinstance(record, dict) and type(step := record.get("step")) is int and step >= 0):
            self._warn('lines that are not JSON objects with an integer "step"')
            return
        numbers = {key: value for key, value in record.items() if type(value) in (int, float) and key != START_MARK}
        if len(numbers) < len(record):
            self._warn("values that are not numbers")
        steps = numbers.pop("steps", None) or self._progress.get("steps")
        numbers = {key: None if type(v) is float and not math.isfinite(v) else v for key, v in numbers.items()}
        # What was logged for later steps, before the script went back to a checkpoint, is superseded.
        if step < self._progress.get("step", math.inf):
            self._journal.append(json.dumps({START_MARK: step}))
        self._journal.append(json.dumps(numbers))
        metrics = self._progress.get("metrics", {}) | numbers
        self._progress = {"step": step, "steps": steps if type(steps) is int else None, "metrics": metrics}
        self._is_stored = False

    def _warn(self, ignored: str) -> None:
        if not self._warned:
            self._warned = True
            self._say(f"Warning: $RUNNER_METRICS_FILE has {ignored}. They are ignored.")
