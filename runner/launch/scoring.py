"""The submitting side of `runner eval`: selects the data, has a worker score a checkpoint, and stores the result."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from runner import credentials
from runner.errors import UserError
from runner.launch import inputs, secrets
from runner.launch.tasks import run_task
from runner.manifest.changes import differences, refuse_unless_allowed
from runner.manifest.resolve import amend
from runner.manifest.runspec import RunSpec
from runner.media.files import READER_VERSION
from runner.plugin import Manifest, OrderSpec
from runner.plugin.config.manifest import Eval
from runner.plugin.config.spec import Change
from runner.runs import leases
from runner.runs.evaluations import Evaluation, store_evaluation
from runner.runs.probe import require_usable
from runner.runs.run import Run
from runner.storage import Location

_AFFECTS_LOSS = "objective.drop_in_eval"
_AFFECTS_METRICS = ("eval.metrics.", "eval.samples", "sample.")


def evaluate(
    run: Run,
    step: int,
    *,
    data: str | None,
    sets: Sequence[str],
    weights: str | None,
    loss_only: bool = False,
    out: Location | None = None,
) -> Evaluation:
    """Evaluate the checkpoint at `step` on `data`, or without it on the held-out rows, as `[eval]` does in training.

    Generated samples are written to `out`.
    """
    run_spec = run.latest().spec
    with secrets.exported(secrets.recover(run, run_spec)), _writable_cache(run) as cache, leases.using(cache):
        if data is None and not (
            run_spec.manifest.data.has_held_out or any(s.strip().startswith("data.") for s in sets)
        ):
            raise _no_held_out_error(run)
        baseline = _with_metrics(secrets.revealed(run_spec).manifest, data)
        manifest = amend(RunSpec(baseline), sets).manifest
        if loss_only and manifest.eval:
            manifest = manifest.with_values("eval", metrics={})
        has_metrics = bool(manifest.eval and manifest.eval.metrics)
        if out and not has_metrics:
            raise UserError("--out would get no samples: only metrics on generated samples make any ([eval.metrics]).")
        refuse_unless_allowed(found := differences(baseline, manifest), run.reference, allow_change=True)
        changes = [
            f"{c.key}={c.new}"
            for c in found
            if c.change is not Change.OPERATIONAL
            or c.key == _AFFECTS_LOSS
            or (has_metrics and c.key.startswith(_AFFECTS_METRICS))
        ]
        if data is not None:
            manifest, changes = _on_other_data(manifest, data), [Location.of(data).uri, *changes]
        elif not manifest.data.has_held_out:
            raise _no_held_out_error(run)
        summary = inputs.index_data(manifest, cache)
        if data is None and (notes := inputs.check_data_changes(run, manifest, summary, cache, allowed=True)):
            print(*notes, sep="\n", file=sys.stderr)
            changes = changes or ["changed data"]
        arguments: dict[str, Any] = {
            "spec": RunSpec(manifest).dump(),
            "summary": asdict(summary),
            "all_rows": data is not None,
            "out": out and out.uri,
        }
        arguments["weights"] = weights or (manifest.eval.weights if manifest.eval else "auto")
        with secrets.exported(manifest.launch.env):
            result = run_task("score", run=run.folder.uri, step=step, cache=cache.uri, **arguments)
    evaluation = result | {"changes": changes}
    if cache == run.cache:
        store_evaluation(run, evaluation)
    return evaluation


def _no_held_out_error(run: Run) -> UserError:
    return UserError(f"{run.id} holds no rows out of training. Name the data to score with --data URI.")


def _with_metrics(manifest: Manifest, data: str | None) -> Manifest:
    """Return the manifest with the model's default metrics, unless it sets its own. `--set` is applied afterward."""
    table = manifest.eval or Eval()
    if not (metrics := table.metrics or manifest.model.default_metrics()) and data is None:
        return manifest
    if data is not None and not manifest.data.has_held_out:
        # An [eval] table is valid only if there are held-out rows.
        manifest = manifest.with_values("data", validation=manifest.data.uri)
    return manifest.model_copy(update={"eval": table.model_copy(update={"metrics": metrics})})


def _on_other_data(manifest: Manifest, uri: str) -> Manifest:
    """Return the manifest with `uri` as its data, read with the run's columns and filters and with no rows held out."""
    if not uri.strip():
        raise UserError("--data: expected a path or a URI.")
    is_built_in = type(manifest.data).__module__.startswith("runner.")
    return manifest.with_values(
        "data",
        uri=credentials.reveal(Location.of(uri).uri),
        type="auto" if is_built_in else manifest.data.type,
        **dict.fromkeys(("files", "validation", "weight")),
        mix={},
        held_out=0.0,
        take=1.0,
        take_from="anywhere",
        order=OrderSpec.of(),
        folder_repeats=False,
        num_repeats=1,
        reader_version=READER_VERSION,
    )


@contextlib.contextmanager
def _writable_cache(run: Run) -> Iterator[Location]:
    """Yield the run's cache, or a temporary folder if the run store is read-only."""
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        cache = run.cache
        try:
            require_usable(run.cache.parent)
        except UserError:
            print("Note: the run's store cannot be written, so the result is not stored.", file=sys.stderr)
            cache = Location.of(folder)
        yield cache
