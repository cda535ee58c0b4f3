"""Writes the export formats that suit any model: runner's own safetensors file, and peft's adapter folder."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from runner.credentials import redact
from runner.errors import UserError, listing
from runner.hub.adapter_reading import CONFIG_KEY, PEFT_CONFIG, PEFT_PREFIX, PEFT_STEM
from runner.hub.adapter_writing import peft_tensors, scaled_adapters_in, write_tensors
from runner.hub.assets import Assets
from runner.hub.files import FORMAT, METADATA_KEY
from runner.hub.lora import is_adapter
from runner.hub.serialization import write_streamed
from runner.hub.weights import WeightSource
from runner.plugin import Lora, Manifest
from runner.storage import Location


def write_weights_file(
    weights: WeightSource | dict[str, Tensor], manifest: Manifest, assets: Assets, out: Location
) -> None:
    """Write one safetensors file, with the model's config and assets in its header.

    The header holds no run id and no time, so equal weights give equal bytes.
    """
    if out.is_local and os.path.isdir(out.uri):
        raise UserError(f"This format is one file, but {out} is a folder. Name a file such as model.safetensors.")
    header = json.dumps({"format": FORMAT, "model": redact(manifest.model.dump()), "assets": assets}, sort_keys=True)
    if isinstance(weights, dict):
        out.write(safetensors.torch.save(weights, {METADATA_KEY: header}), durable=True)
    else:
        write_streamed(weights, {METADATA_KEY: header}, out)


def write_peft_folder(
    weights: WeightSource, lora: Lora, out: Location, entries: Mapping[str, object] | None = None
) -> None:
    """Write the adapters and their config, with further `entries`, for `PeftModel.from_pretrained`."""
    adapters, alpha = scaled_adapters_in(weights, 1.0), lora.alpha or lora.rank
    # peft treats a list of names as suffixes, which could match more layers.
    config: dict[str, object] = {"r": lora.rank, "target_modules": "|".join(map(re.escape, sorted(adapters)))}
    if lora.method == "lokr":
        config |= {"peft_type": "LOKR", "alpha": alpha, "decompose_factor": lora.factor or -1}
    else:
        config |= {"peft_type": "LORA", "lora_alpha": alpha, "lora_dropout": lora.dropout}
        config["use_dora"] = lora.method == "dora"
    if buffers := [name for name in weights.meta_tensors if not is_adapter(name)]:
        print(f"Note: a peft folder has no buffers, so the base model's apply:\n{listing(buffers, 5)}", file=sys.stderr)
    # With the config in its header, the file keeps its scale for `init.from` when it is moved or renamed.
    metadata = {"format": "pt", CONFIG_KEY: json.dumps(config)}
    write_tensors(peft_tensors(adapters, PEFT_PREFIX), metadata, out / f"{PEFT_STEM}.safetensors")
    (out / PEFT_CONFIG).write_json({**config, **(entries or {})}, durable=True)
