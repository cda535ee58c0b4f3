"""What a run starts from, named by content: its data and its parent's weights."""

from __future__ import annotations

from typing import Any

from runner.errors import UserError, listing
from runner.manifest.changes import defining_settings
from runner.manifest.runspec import RunSpec
from runner.manifest.schema import Manifest
from runner.runs.attempt import Attempt
from runner.runs.run import Run
from runner.runs.store import Store
from runner.storage import Location, digest


def describe_data(manifest: Manifest, cache: Location) -> dict[str, Any]:
    index = manifest.data.index(manifest.model.columns())
    return {"fingerprint": index.fingerprint(cache), "rows": len(index.rows)}


def describe_run(parent: Run, manifest: Manifest) -> dict[str, Any]:
    """A run's newest checkpoint, as the parent of `manifest`."""
    checkpoint = parent.checkpoint()
    conflicts = manifest.model.conflicts_with_parent(parent.latest().spec.manifest.model)
    if lines := [f"model.{key}: {message}" for key, message in conflicts]:
        raise UserError(f"init.from: the run {parent.id} does not fit:\n{listing(lines)}")
    return {"run": parent.folder.uri, "step": checkpoint.step, "identity": checkpoint.identity}


def describe_source(manifest: Manifest, store: Store) -> dict[str, Any] | None:
    """The parent that `init.from` names as a run or a file."""
    if manifest.init is None:
        return None
    if not manifest.init.source.endswith(".safetensors"):
        try:
            parent = store.find(manifest.init.source)
        except UserError as error:
            raise UserError(f"init.from names no manifest, .safetensors file or run. {error}") from error
        return describe_run(parent, manifest)
    file = Location.of(manifest.init.source)
    if not file.exists():
        raise UserError(f"init.from: {file} does not exist.")
    return {"file": file.uri, "identity": file.checksum()}


def stage_key(spec: RunSpec, store: Store, data: dict[str, Any]) -> str:
    """Equal for runs with the same non-operational settings, data and parent."""
    if spec.parent:
        parent = stage_key(spec.parent, store, describe_data(spec.parent.manifest, store.cache))
    else:
        parent = (describe_source(spec.manifest, store) or {}).get("identity", "")
    return digest([defining_settings(spec.manifest), data["fingerprint"], parent])


def require_same_data(run: Run, data: dict[str, Any]) -> None:
    before = run.last_written("inputs").get("data", data)
    if before != data:
        change = (
            "the contents differ" if before["rows"] == data["rows"] else f"{before['rows']} rows became {data['rows']}"
        )
        raise UserError(
            f"The data has changed since {run.id} last ran: {change}. Restore it, or resume with --allow-change."
        )


def record_continued(attempt: Attempt, run: Run, data: dict[str, Any]) -> None:
    """The inputs of an attempt that goes on from a checkpoint, for which the parent need not exist any more."""
    if not attempt.record["allow_change"]:
        require_same_data(run, data)
    before = run.last_written("inputs")
    settings = digest(defining_settings(attempt.spec.manifest))
    # A run that was changed on the way equals no run that had either setting throughout.
    unchanged = (before["data"], before["settings"]) == (data, settings)
    attempt.write(
        "inputs", {**before, "data": data, "settings": settings, "stage": before["stage"] if unchanged else None}
    )


def record_first(attempt: Attempt, data: dict[str, Any], parent: dict[str, Any] | None, key: str) -> None:
    settings = digest(defining_settings(attempt.spec.manifest))
    attempt.write("inputs", {"data": data, "settings": settings, "parent": parent, "stage": key})
