"""Conversion between our parameter names and those of Pyramid Flow's own checkpoints."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from runner.hub.adapter_reading import holds_adapter, read_adapter
from runner.hub.folders import with_our_names, with_published_names
from runner.hub.serialization import write_streamed
from runner.hub.weights import state_dict_in
from runner.plugin import Location, ModelSpec, RenamedWeights, WeightSource


def import_adapter(weights: WeightSource, model: ModelSpec) -> WeightSource | None:
    """Return a file's adapters under our names, or None if it holds none. The original's layers have the same names."""
    if not holds_adapter(weights):
        return None
    with torch.device("meta"):
        network = model.build()
    return read_adapter(weights, network, prefixes=("transformer.", "dit."))


def write_comfyui(weights: WeightSource, published_names: Mapping[str, str], out: Location) -> None:
    """Write the whole transformer as one file with the published names. The ComfyUI wrapper loads no adapters."""
    write_streamed(with_published_names(weights, published_names), {"format": "pt"}, out)


def read_checkpoint(file: WeightSource, published_names: Mapping[str, str]) -> WeightSource:
    """Return the transformer's weights under our names. The original's training checkpoints prefix them with "dit."."""
    stored = state_dict_in(file, "model", [])
    unprefixed = RenamedWeights(stored, {key.removeprefix("dit."): key for key in stored.meta_tensors})
    return with_our_names(unprefixed, published_names)
