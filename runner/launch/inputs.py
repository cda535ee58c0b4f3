"""What a run starts from, named by content: its data and its parent's weights."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from runner.errors import UserError, listing
from runner.manifest.changes import defining_settings
from runner.manifest.runspec import RunSpec
from runner.plugin import Manifest
from runner.runs import leases
from runner.runs.attempt import Attempt
from runner.runs.run import Run
from runner.runs.store import Store
from runner.storage import Location, digest

if TYPE_CHECKING:
    from runner.data.index import Summary


def index_data(manifest: Manifest, cache: Location) -> Summary:
    from runner.data.indexing import build_index

    with leases.using(cache):
        return build_index(manifest.data, manifest.model.columns(), cache)


def describe_data(manifest: Manifest, summary: Summary) -> dict[str, Any]:
    by_shard = manifest.data.order.follows_shards
    fingerprint = digest([summary.fingerprint, summary.shards]) if by_shard else summary.fingerprint
    return {"fingerprint": fingerprint, "rows": summary.rows}


def describe_run(parent: Run, manifest: Manifest) -> dict[str, Any]:
    """A run's checkpoint, as the parent of `manifest`."""
    try:
        checkpoint = parent.checkpoint(manifest.init.step if manifest.init else None)
    except UserError as error:
        raise UserError(f"init.{'step' if parent.checkpoints.committed() else 'from'}: {error}") from error
    conflicts = manifest.model.conflicts_with_parent(parent.latest().spec.manifest.model)
    if lines := [f"model.{key}: {message}" for key, message in conflicts]:
        raise UserError(f"init.from: the run {parent.id} does not fit:\n{listing(lines)}")
    return {"run": parent.folder.uri, "step": checkpoint.step, "identity": checkpoint.identity}


def describe_source(manifest: Manifest, store: Store, *, identified: bool = True) -> dict[str, Any] | None:
    """The parent that `init.from` names as a run or a file. Unless `identified`, a file is not read for its hash."""
    if manifest.init is None:
        return None
    if not manifest.init.is_file:
        try:
            parent = store.find(manifest.init.source)
        except UserError as error:
            raise UserError(f"init.from names no manifest, file of weights or run. {error}") from error
        return describe_run(parent, manifest)
    file = Location.of(manifest.init.source)
    if not file.exists():
        raise UserError(f"init.from: {file} does not exist.")
    return {"file": file.uri, "identity": file.checksum() if identified else None}


def stage_key(spec: RunSpec, store: Store, summary: Summary) -> str:
    """Equal for runs with the same non-operational settings, data and parent."""
    if spec.parent:
        parent = stage_key(spec.parent, store, index_data(spec.parent.manifest, store.cache))
    else:
        parent = (describe_source(spec.manifest, store) or {}).get("identity", "")
    return digest([defining_settings(spec.manifest), describe_data(spec.manifest, summary)["fingerprint"], parent])


def data_changes(run: Run, manifest: Manifest, summary: Summary, cache: Location, *, allowed: bool) -> list[str]:
    """A note on how the data differs from what the run last read, if it does. Unless `allowed`, that is refused."""
    from runner.data.changes import describe_changes

    data = describe_data(manifest, summary)
    if (before := run.last_written("inputs").get("data", data)) == data:
        return []
    changes = describe_changes(cache, run.last_written("index")["file"], summary.file)
    counts = [f"{before['rows']} rows became {data['rows']}"] if before["rows"] != data["rows"] else []
    note = f"The data has changed since {run.id} last ran:\n{listing([*counts, *changes] or ['its contents'], 20)}"
    if not allowed:
        raise UserError(f"{note}\nRestore it, or resume with --allow-change.")
    return [note]


def record_continued(attempt: Attempt, run: Run, summary: Summary) -> None:
    """The inputs of an attempt that goes on from a checkpoint, for which the parent need not exist any more."""
    data = describe_data(attempt.spec.manifest, summary)
    attempt.write("index", asdict(summary))
    before = run.last_written("inputs")
    settings = digest(defining_settings(attempt.spec.manifest))
    # A run that was changed on the way equals no run that had either setting throughout.
    unchanged = (before["data"], before["settings"]) == (data, settings)
    attempt.write(
        "inputs", {**before, "data": data, "settings": settings, "stage": before["stage"] if unchanged else None}
    )


def record_first(attempt: Attempt, summary: Summary, parent: dict[str, Any] | None, key: str) -> None:
    data = describe_data(attempt.spec.manifest, summary)
    attempt.write("index", asdict(summary))
    settings = digest(defining_settings(attempt.spec.manifest))
    attempt.write("inputs", {"data": data, "settings": settings, "parent": parent, "stage": key})
