"""Converts between a tensor's name in a network and its name in a checkpoint, which is `network/tensor`."""

from __future__ import annotations

from runner.hub.lora import LORA_A, LORA_B
from runner.hub.weights import (
    RenamedWeights,
    WeightSource,
)
from runner.plugin import MAIN, ModelSpec


def as_main(source: WeightSource) -> WeightSource:
    """Rename the main network's tensors to their checkpoint names."""
    return RenamedWeights(source, {f"{MAIN}/{name}": name for name in source.meta_tensors})


def of_main(source: WeightSource) -> WeightSource:
    """Select the main network's tensors from a checkpoint, under their names in the network."""
    return RenamedWeights(
        source, {key.partition("/")[2]: key for key in source.meta_tensors if key.startswith(f"{MAIN}/")}
    )


def with_shared_adapters(source: WeightSource, model: ModelSpec) -> WeightSource:
    """List a shared LoRA A matrix under every layer that uses it. A checkpoint stores it only once."""

    def adapter(layer: str) -> str:
        return model.adapter_of(layer.partition("/")[2]) or layer

    a_keys = {adapter(key.removesuffix(LORA_A)): key for key in source.meta_tensors if key.endswith(LORA_A)}
    layers = [key.removesuffix(LORA_B) for key in source.meta_tensors if key.endswith(LORA_B)]
    per_layer = {layer + LORA_A: a_keys[adapter(layer)] for layer in layers}
    return RenamedWeights(source, per_layer | {key: key for key in source.meta_tensors})
