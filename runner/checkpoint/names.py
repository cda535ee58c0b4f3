"""TODO(docstring)."""

from __future__ import annotations

from runner.hub.lora import LORA_A, LORA_B
from runner.hub.weights import (
    RenamedWeights,
    WeightSource,
)
from runner.plugin import MAIN, ModelSpec


def as_main(source: WeightSource) -> WeightSource:
    """From names in the main network to those in a checkpoint."""
    return RenamedWeights(source, {f"{MAIN}/{name}": name for name in source.meta_tensors})


def of_main(source: WeightSource) -> WeightSource:
    return RenamedWeights(
        source, {key.partition("/")[2]: key for key in source.meta_tensors if key.startswith(f"{MAIN}/")}
    )


def with_shared_adapters(source: WeightSource, model: ModelSpec) -> WeightSource:
    """A checkpoint holds a shared A once. Here every layer has it."""

    def adapter(layer: str) -> str:
        return model.adapter_of(layer.partition("/")[2]) or layer

    downs = {adapter(key.removesuffix(LORA_A)): key for key in source.meta_tensors if key.endswith(LORA_A)}
    layers = [key.removesuffix(LORA_B) for key in source.meta_tensors if key.endswith(LORA_B)]
    further = {layer + LORA_A: downs[adapter(layer)] for layer in layers}
    return RenamedWeights(source, further | {key: key for key in source.meta_tensors})
