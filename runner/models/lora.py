"""Selects which of the main network's parameters train: LoRA adapters, and those that `train.only` matches."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from runner.errors import UserError, suggest
from runner.hub.lora import is_adapter, matches
from runner.plugin import Lora, ModelSpec

_PEFT_PARTS = re.compile(r"\.base_layer(?=\.|$)|(?<=\.lora_[AB])\.default(?=\.)")


def stored_name(name: str) -> str:
    """Return a parameter's name without the ".base_layer" and ".default" that peft's wrappers insert.

    Checkpoints, exports and the manifest's patterns all use these names.
    """
    return _PEFT_PARTS.sub("", name)


def require_matches(key: str, patterns: Iterable[str], names: Collection[str], what: str) -> None:
    """Raise a UserError if a pattern of the manifest's `key` matches none of `names`, each of which is a `what`."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            prefixes = {f"{first}.*" if rest else first for first, _, rest in (name.partition(".") for name in names)}
            raise UserError(f'{key}: "{pattern}" matches no {what}. {suggest(pattern, prefixes, "These would")}')


def add_adapters(network: nn.Module, blocks: list[nn.Module], spec: Lora, model: ModelSpec) -> None:
    """Wrap linear layers in peft's LoRA layers.

    Without `lora.targets`, the layers are those for which the model names an adapter, or else all linear layers in its
    blocks. Layers with the same adapter name share their A matrix.
    """
    linear = {name: module for name, module in network.named_modules() if isinstance(module, nn.Linear)}
    require_matches("lora.targets", spec.targets, linear, "linear layer")
    in_blocks = {module for block in blocks or [network] for module in block.modules()}
    defaults = [name for name in linear if model.adapter_of(name)] or [n for n in linear if linear[n] in in_blocks]
    targets = [name for name in linear if matches(name, spec.targets)] if spec.targets else defaults
    if not targets:
        raise UserError("[lora] would do nothing, since this model's blocks have no linear layer.")
    import peft

    # peft treats a list of names as suffixes, which could match more layers.
    exact_regex = "|".join(map(re.escape, targets))
    alpha = spec.alpha or spec.rank
    config = peft.LoraConfig(r=spec.rank, lora_alpha=alpha, lora_dropout=spec.dropout, target_modules=exact_regex)
    peft.inject_adapter_in_model(config, network, low_cpu_mem_usage=True)
    shared: dict[str, nn.Parameter] = {}
    for name in targets:
        lora_a: Any = network.get_submodule(f"{name}.lora_A.default")
        lora_a.weight = shared.setdefault(model.adapter_of(name) or name, lora_a.weight)


def train_only(network: nn.Module, patterns: list[str]) -> None:
    """Freeze every parameter except the LoRA adapters and those that match `patterns`."""
    parameters = {stored_name(name): parameter for name, parameter in network.named_parameters()}
    require_matches("train.only", patterns, parameters, "parameter")
    for name, parameter in parameters.items():
        parameter.requires_grad_(is_adapter(name) or matches(name, patterns))
