"""Completes `[lora]` from the adapter file that `init.from` names, before any worker builds a network."""

from __future__ import annotations

import json
import re
import zipfile
from dataclasses import replace

from runner.launch.tasks import run_task
from runner.manifest.layers import display_path
from runner.manifest.resolve import with_lora_settings
from runner.manifest.runspec import RunSpec
from runner.plugin import Lora
from runner.storage import Location

_ADAPTER_NAME = re.compile(rb"[._](lora[._](A|down|linear_layer)|lokr_w1)")
_MAX_HEADER_BYTES = 100 << 20
"""The limit of the safetensors format."""


def completed_from_file(spec: RunSpec) -> tuple[RunSpec, list[str]]:
    """Return the spec with no `[lora]` key left open, and lines that say what the file decided.

    Only the first stage can start from a file. A worker reads it, and only if its header names an adapter's tensors.
    """
    if spec.parent:
        parent, notes = completed_from_file(spec.parent)
        return replace(spec, parent=parent), notes
    if not (spec.open_lora_keys and (init := spec.manifest.init)):
        return spec, []
    file = Location.of(init.source)
    if not file.exists():
        # Whoever reads the weights reports this.
        return spec, []
    values = run_task("adapter_settings", spec=spec.dump()) if _names_an_adapter(file) else None
    if values is None:
        return replace(spec, open_lora_keys=()), []
    completed = with_lora_settings(spec, values, display_path(file.uri))
    always, defaults = ("rank", "targets"), Lora().dump()
    shown = {key: values[key] for key in spec.open_lora_keys if key in always or values[key] != defaults[key]}
    settings = [
        "the default lora.targets" if value == [] else f"lora.{key} = {json.dumps(value)}"
        for key, value in shown.items()
    ]
    return completed, [f"The adapter {display_path(file.uri)} sets {', '.join(settings)}."] if settings else []


def completed_like(spec: RunSpec, stored: RunSpec) -> RunSpec:
    """Return the spec with its open `[lora]` keys as in an existing run, whose adapter file may be gone by now."""
    if spec.parent and stored.parent:
        return replace(spec, parent=completed_like(spec.parent, stored.parent))
    if not spec.open_lora_keys or stored.open_lora_keys or spec.manifest.init != stored.manifest.init:
        return spec
    if (lora := stored.manifest.lora) is None:
        return replace(spec, open_lora_keys=())
    values = {key: value for key, value in lora.dump().items() if key in spec.open_lora_keys}
    return with_lora_settings(spec, values, f"the settings of {stored.manifest.name}")


def _names_an_adapter(file: Location) -> bool:
    """Search the part of a weights file that lists its tensors. Nothing is parsed, so a corrupt file is no error."""
    with file.open() as stream:
        start = stream.read(8)
        if file.name.endswith(".safetensors"):
            return bool(_ADAPTER_NAME.search(stream.read(min(int.from_bytes(start, "little"), _MAX_HEADER_BYTES))))
        if start.startswith(b"PK") and stream.seekable():
            try:
                with zipfile.ZipFile(stream) as archive:
                    pickles = [name for name in archive.namelist() if name.endswith("data.pkl")]
                    return any(_ADAPTER_NAME.search(archive.read(name)) for name in pickles)
            except zipfile.BadZipFile:
                return False
        # torch's older format begins with the pickle.
        return bool(_ADAPTER_NAME.search(stream.read(1 << 20)))
