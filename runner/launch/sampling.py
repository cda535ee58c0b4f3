"""The submitting side of `runner sample MANIFEST`: finds the manifest's initial weights, and starts a worker."""

from __future__ import annotations

from typing import Any

from runner.errors import UserError
from runner.launch import inputs, secrets
from runner.launch.adapter_settings import completed_from_file
from runner.launch.tasks import run_task
from runner.manifest.layers import display_path
from runner.manifest.runspec import RunSpec
from runner.plugin import Manifest
from runner.plugin.config.lora import ADAPTER_FILE_KEYS
from runner.runs.store import Store
from runner.storage import Location

_HINT = "Name the weights with --set init.from=FILE, or give a run in place of the manifest."


def from_manifest(manifest: Manifest, store: Store, sampler: dict[str, Any], out: Location) -> dict[str, Any]:
    """Generate samples from the manifest's initial weights into `out`. No run is created, and no data is read."""
    init = manifest.init
    if init is None and not manifest.model.is_pretrained:
        raise UserError(f"{manifest.name} starts from random weights, so there is nothing to sample. {_HINT}")
    if init and init.is_stage:
        raise UserError(f"{manifest.name} starts from the stage {display_path(init.source)}, which is a run. {_HINT}")
    with secrets.exported(manifest.launch.env):
        parent = inputs.describe_init_source(manifest, store, with_checksum=False)
        stated = manifest.lora.model_fields_set if manifest.lora else set()
        open_keys = tuple(key for key in ADAPTER_FILE_KEYS if key not in stated) if init and init.is_file else ()
        spec, notes = completed_from_file(RunSpec(manifest, open_lora_keys=open_keys))
        for note in notes:
            print(note)
        arguments: dict[str, Any] = {"spec": spec.dump(), "parent": parent, "sampler": sampler}
        return run_task("sample_published", out=out.uri, cache=store.cache.uri, **arguments)
