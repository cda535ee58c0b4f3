"""The frozen LoRA of `[helper_adapter]`, which adds to its layers' outputs except while the network samples.

Its matrices are non-persistent buffers, and a forward hook applies them. So they are in no state dict, no strategy
shards them, and they work alike on a quantized layer, a layer that trains, and a layer with any adapter of peft's.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from runner.hub.lora import LORA_A, LORA_B, adapters_by_layer
from runner.hub.weights import WeightSource, read_tensors
from runner.models.meta_model import MetaModel
from runner.plugin import MAIN

HELPER_PREFIX = "helper_adapter/"
"""Precedes the names of the helper's tensors among a run's frozen weights."""
_CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}


def attach_helper(meta_models: Mapping[str, MetaModel], frozen: WeightSource) -> None:
    """Add the helper that a run's frozen weights hold, if any, to the main network and its EMA copy."""
    stored = {key: meta for key, meta in frozen.meta_tensors.items() if key.startswith(HELPER_PREFIX)}
    networks = [meta_model.network for meta_model in meta_models.values() if meta_model.origin == MAIN]
    for name, parts in adapters_by_layer(read_tensors(frozen, stored) if stored else {}).items():
        for network in networks:
            layer: Any = network.get_submodule(name.removeprefix(HELPER_PREFIX))
            layer.register_buffer("helper_down", parts[LORA_A], persistent=False)
            layer.register_buffer("helper_up", parts[LORA_B], persistent=False)
            layer.helper_enabled = True
            layer.register_forward_hook(_add_helper)


def _add_helper(layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not layer.helper_enabled:
        return output
    x, down, up = arguments[0], layer.helper_down, layer.helper_up
    if down.ndim == 2:
        update = F.linear(F.linear(x, down), up)
    else:
        update = _CONVOLUTIONS[down.ndim](getattr(layer, "base_layer", layer)._conv_forward(x, down, None), up)
    return output + update.to(output.dtype)


@contextmanager
def helper_disabled(network: nn.Module) -> Iterator[None]:
    """Turn the network's helper adapter off while the block runs."""
    layers: list[Any] = [layer for layer in network.modules() if getattr(layer, "helper_enabled", False)]
    for layer in layers:
        layer.helper_enabled = False
    try:
        yield
    finally:
        for layer in layers:
            layer.helper_enabled = True
