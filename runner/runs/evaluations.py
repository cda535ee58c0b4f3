"""The results of `runner eval`, kept in the run's `evaluations/step-N/`."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from runner.credentials import redact
from runner.runs.checkpoints import step_folder
from runner.runs.run import Run
from runner.storage import digest

Evaluation = dict[str, Any]
"""`step`, `weights`, `rows`, `metrics`, `time`, and `changes`: how it differs from the run's own evaluation, if so."""


def store_evaluation(run: Run, evaluation: Evaluation) -> None:
    """It replaces one of the same step, weights and changes, but keeps the metrics that only that one has."""
    name = digest([evaluation["weights"], evaluation["changes"]])[:16]
    file = run.evaluations / step_folder(evaluation["step"]) / f"{name}.json"
    with contextlib.suppress(ValueError):
        earlier = file.read_json() or {"metrics": {}}
        evaluation = earlier | evaluation | {"metrics": earlier["metrics"] | evaluation["metrics"]}
    file.write_json(redact(evaluation) | {"time": time.time()}, durable=True)


def stored_evaluations(run: Run) -> list[Evaluation]:
    """By step, and within a step the latest last."""
    found = []
    for path in run.evaluations.sizes():
        with contextlib.suppress(ValueError):
            found += [(run.evaluations / path).read_json()] if path.endswith(".json") else []
    return sorted(filter(None, found), key=lambda evaluation: (evaluation["step"], evaluation["time"]))


def as_metrics(evaluation: Evaluation) -> dict[str, Any]:
    """As a logged step. A score that is not comparable with the run's own has "@" and its changes after its name."""
    suffix = f"@{','.join(evaluation['changes'])}" if evaluation["changes"] else ""
    return {"step": evaluation["step"], **{f"eval/{key}{suffix}": v for key, v in evaluation["metrics"].items()}}
