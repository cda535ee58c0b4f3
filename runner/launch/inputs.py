"""Identifies a run's inputs, its data and its parent's weights, by their contents, and records them."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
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
    """Build the dataset's index in the cache, or reuse it, and return its summary."""
    from runner.data.indexing import build_index

    with leases.using(cache):
        return build_index(manifest.data, manifest.model.columns(), cache)


def describe_data(manifest: Manifest, summary: Summary) -> dict[str, Any]:
    """Return the dataset's fingerprint and row count. The shard layout counts only if the order depends on it."""
    by_shard = manifest.data.order.follows_shards
    fingerprint = digest([summary.fingerprint, summary.shards]) if by_shard else summary.fingerprint
    return {"fingerprint": fingerprint, "rows": summary.rows}


def describe_parent_run(parent: Run, manifest: Manifest) -> dict[str, Any]:
    """Return the record of the checkpoint of `parent` that `manifest` starts from. Raise if the models conflict."""
    parent.require_not_script("init.from, unless it names a file of weights,")
    try:
        checkpoint = parent.checkpoint(manifest.init.step if manifest.init else None)
    except UserError as error:
        raise UserError(f"init.{'step' if parent.checkpoints.committed() else 'from'}: {error}") from error
    conflicts = manifest.model.conflicts_with_parent(parent.latest().spec.manifest.model)
    if lines := [f"model.{key}: {message}" for key, message in conflicts]:
        raise UserError(f"init.from: the run {parent.id} does not fit:\n{listing(lines)}")
    return {"run": parent.folder.uri, "step": checkpoint.step, "identity": checkpoint.identity}


def describe_init_source(manifest: Manifest, store: Store, *, with_checksum: bool = True) -> dict[str, Any] | None:
    """Return the record of the run or weights file that `init.from` names, or None without `[init]`.

    A file is read and hashed only if `with_checksum`.
    """
    if manifest.init is None:
        return None
    if not manifest.init.is_file:
        try:
            parent = store.find(manifest.init.source)
        except UserError as error:
            if files := _weights_files_in(Location.of(manifest.init.source)):
                raise UserError(f"init.from is a folder. Name a file in it:\n{listing(files, 5)}") from error
            raise UserError(f"init.from names no manifest, file of weights or run. {error}") from error
        return describe_parent_run(parent, manifest)
    file = Location.of(manifest.init.source)
    if not file.exists():
        raise UserError(f"init.from: {file} does not exist.")
    return {"file": file.uri, "identity": file.checksum() if with_checksum else None}


def _weights_files_in(folder: Location) -> list[str]:
    """Return the safetensors files in a local folder or its subfolders, where `runner export` puts them."""
    patterns = ("*.safetensors", "*/*.safetensors") if folder.is_local else ()
    return sorted(str(file) for pattern in patterns for file in Path(folder.uri).glob(pattern))


def helper_file(manifest: Manifest) -> Location | None:
    """Return the file that `helper_adapter.from` names, which must exist. None without one, or if it is on the hub."""
    if manifest.helper_adapter is None or manifest.helper_adapter.is_on_hub:
        return None
    if not (file := Location.of(manifest.helper_adapter.source)).exists():
        raise UserError(f"helper_adapter.from: {file} does not exist.")
    return file


def stage_key(spec: RunSpec, store: Store, summary: Summary) -> str:
    """Return a hash that is equal for runs with the same non-operational settings, data and parent."""
    if spec.parent:
        parent = stage_key(spec.parent, store, index_data(spec.parent.manifest, store.cache))
    else:
        parent = (describe_init_source(spec.manifest, store) or {}).get("identity", "")
    helper = [file.checksum()] if (file := helper_file(spec.manifest)) else []
    data = describe_data(spec.manifest, summary)["fingerprint"]
    return digest([defining_settings(spec.manifest), data, parent, *helper])


def check_data_changes(run: Run, manifest: Manifest, summary: Summary, cache: Location, *, allowed: bool) -> list[str]:
    """Return a note if the data has changed since the run last read it. Unless `allowed`, raise instead."""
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


def record_resumed_inputs(attempt: Attempt, run: Run, summary: Summary) -> None:
    """Record the inputs of an attempt that resumes from a checkpoint. The parent may no longer exist."""
    data = describe_data(attempt.spec.manifest, summary)
    attempt.write("index", asdict(summary))
    before = run.last_written("inputs")
    settings = digest(defining_settings(attempt.spec.manifest))
    # A run whose settings or data changed midway loses its stage key, so that it is never reused as a stage.
    unchanged = (before["data"], before["settings"]) == (data, settings)
    attempt.write(
        "inputs", {**before, "data": data, "settings": settings, "stage": before["stage"] if unchanged else None}
    )


def record_initial_inputs(attempt: Attempt, summary: Summary, parent: dict[str, Any] | None, key: str) -> None:
    """Record the inputs of an attempt that starts at step 0. `key` is the run's `stage_key`."""
    data = describe_data(attempt.spec.manifest, summary)
    attempt.write("index", asdict(summary))
    settings = digest(defining_settings(attempt.spec.manifest))
    attempt.write("inputs", {"data": data, "settings": settings, "parent": parent, "stage": key})
