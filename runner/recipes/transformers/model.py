"""Builds transformers' own network in a form that LoRA, quantization and the parallel strategies can work on."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from runner.recipes.transformers.architecture import Architecture
from runner.recipes.transformers.attention import IMPLEMENTATION

_NOT_ADAPTED = re.compile(r"vision|visual|audio_tower|(^|\.)(router|gate|indexer)(\.|$)")
"""Towers for other modalities, and the layers that only select experts or tokens."""


def build_network(architecture: Architecture) -> nn.Module:
    """Construct the network, with an `nn.Linear` in place of each `Conv1D`, and with this recipe's attention."""
    network = architecture.construct()
    for name in conv1d_layers(network):
        layer = network.get_submodule(name)
        network.set_submodule(name, nn.Linear(layer.nx, layer.nf))
    if architecture.has_pluggable_attention:
        # T5 and others give their stacks copies of the config, which `set_attn_implementation` does not reach.
        for module in network.modules():
            if getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa":
                module.config._attn_implementation = IMPLEMENTATION
    return network


def conv1d_layers(network: nn.Module) -> list[str]:
    """Name the layers of GPT-2's `Conv1D` class: linear layers whose weight is stored transposed."""
    return [name for name, module in network.named_modules() if isinstance(module, Conv1D)]


def repeated_blocks(network: Any) -> list[nn.Module]:
    """Return the outermost list entries whose class transformers keeps whole on one device."""
    kinds = set(network._no_split_modules or ())

    def find(module: nn.Module) -> list[nn.Module]:
        is_list = isinstance(module, nn.ModuleList)
        return [
            block
            for child in module.children()
            for block in ([child] if is_list and (type(child).__name__ in kinds or not kinds) else find(child))
        ]

    return find(network)


@lru_cache(maxsize=8)
def default_lora_targets(architecture: Architecture) -> set[str]:
    """Name the linear layers in the blocks, except those whose adapter would not act or would change the routing."""
    network = architecture.meta_network
    in_blocks = {module for block in repeated_blocks(network) for module in block.modules()}

    def is_read_by_its_parent(name: str) -> bool:
        # Mamba's kernels are given the weights of all but the input projection.
        parent, _, leaf = name.rpartition(".")
        return type(network.get_submodule(parent)).__name__.endswith(("Mixer", "MambaLayer")) and leaf != "in_proj"

    return {
        name
        for name, module in network.named_modules()
        if module in in_blocks and isinstance(module, nn.Linear | Conv1D)
        if not (_NOT_ADAPTED.search(name) or is_read_by_its_parent(name))
    }
