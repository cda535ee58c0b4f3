"""Writes runner's own export format: one safetensors file with the model's config and assets in its header."""

from __future__ import annotations

import json
import os

import safetensors.torch
from torch import Tensor

from runner.credentials import redact
from runner.errors import UserError
from runner.hub.assets import Assets
from runner.hub.files import FORMAT, METADATA_KEY
from runner.hub.serialization import write_streamed
from runner.hub.weights import WeightSource
from runner.plugin import Manifest
from runner.storage import Location


def write_weights_file(
    weights: WeightSource | dict[str, Tensor], manifest: Manifest, assets: Assets, out: Location
) -> None:
    """Write the file. The header holds no run id and no time, so equal weights give equal bytes."""
    if out.is_local and os.path.isdir(out.uri):
        raise UserError(f"This format is one file, but {out} is a folder. Name a file such as model.safetensors.")
    header = json.dumps({"format": FORMAT, "model": redact(manifest.model.dump()), "assets": assets}, sort_keys=True)
    if isinstance(weights, dict):
        out.write(safetensors.torch.save(weights, {METADATA_KEY: header}), durable=True)
    else:
        write_streamed(weights, {METADATA_KEY: header}, out)
