"""Conversion between our parameter names and those of Pyramid Flow's own checkpoints."""

from __future__ import annotations

from collections.abc import Mapping

from runner.hub.folders import with_our_names, with_published_names
from runner.hub.serialization import write_streamed
from runner.hub.weights import state_dict_in
from runner.plugin import Location, RenamedWeights, WeightSource


def write_comfyui(weights: WeightSource, published_names: Mapping[str, str], out: Location) -> None:
    """Write the whole transformer as one file with the published names. The ComfyUI wrapper loads no adapters."""
    write_streamed(with_published_names(weights, published_names), {"format": "pt"}, out)


def read_checkpoint(file: WeightSource, published_names: Mapping[str, str]) -> WeightSource:
    """Return the transformer's weights under our names. The original's training checkpoints prefix them with "dit."."""
    stored = state_dict_in(file, "model", [])
    unprefixed = RenamedWeights(stored, {key.removeprefix("dit."): key for key in stored.meta_tensors})
    return with_our_names(unprefixed, published_names)
