"""Stores and loads the results of `runner eval`, under the run's `evaluations/step-N/`."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from runner.credentials import redact
from runner.runs.checkpoints import step_folder
from runner.runs.run import Run
from runner.storage import digest

Evaluation = dict[str, Any]
"""A result, with the keys `step`, `weights`, `rows`, `metrics`, `time` and `changes`.

`changes` lists how its data or settings differ from the run's own evaluation.
"""


def store_evaluation(run: Run, evaluation: Evaluation) -> None:
    """Store a result, merged over any earlier one with the same step, weights and changes."""
    name = digest([evaluation["weights"], evaluation["changes"]])[:16]
    file = run.evaluations / step_folder(evaluation["step"]) / f"{name}.json"
    with contextlib.suppress(ValueError):
        earlier = file.read_json() or {"metrics": {}}
        evaluation = earlier | evaluation | {"metrics": earlier["metrics"] | evaluation["metrics"]}
    file.write_json(redact(evaluation) | {"time": time.time()}, durable=True)


def stored_evaluations(run: Run) -> list[Evaluation]:
    """Return a run's stored results, sorted by step and then by time."""
    found = []
    for path in run.evaluations.sizes():
        with contextlib.suppress(ValueError):
            found += [(run.evaluations / path).read_json()] if path.endswith(".json") else []
    return sorted(filter(None, found), key=lambda evaluation: (evaluation["step"], evaluation["time"]))


def as_metrics(evaluation: Evaluation) -> dict[str, Any]:
    """Convert a result to the format of a logged step.

    A result with changes is not comparable with the run's own evaluation, so its metric names get the suffix
    `@CHANGES`.
    """
    suffix = f"@{','.join(evaluation['changes'])}" if evaluation["changes"] else ""
    return {"step": evaluation["step"], **{f"eval/{key}{suffix}": v for key, v in evaluation["metrics"].items()}}
