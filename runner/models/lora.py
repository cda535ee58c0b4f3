"""Which of the main network's parameters train: LoRA adapters, and `train.only`."""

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
    """peft's wrapping renames a layer's weights. They keep their former names everywhere else."""
    return _PEFT_PARTS.sub("", name)


def require_matches(key: str, patterns: Iterable[str], names: Collection[str], what: str) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            starts = {f"{first}.*" if rest else first for first, _, rest in (name.partition(".") for name in names)}
            raise UserError(f'{key}: "{pattern}" matches no {what}. {suggest(pattern, starts, "These would")}')


def add_adapters(network: nn.Module, blocks: list[nn.Module], spec: Lora, model: ModelSpec) -> None:
    linear = {name: module for name, module in network.named_modules() if isinstance(module, nn.Linear)}
    require_matches("lora.targets", spec.targets, linear, "linear layer")
    in_blocks = {module for block in blocks or [network] for module in block.modules()}
    usual = [name for name in linear if model.adapter_of(name)] or [n for n in linear if linear[n] in in_blocks]
    chosen = [name for name in linear if matches(name, spec.targets)] if spec.targets else usual
    if not chosen:
        raise UserError("[lora] would do nothing, since this model's blocks have no linear layer.")
    import peft

    # peft takes a list as endings of names, and so would choose more.
    exactly = "|".join(map(re.escape, chosen))
    alpha = spec.alpha or spec.rank
    config = peft.LoraConfig(r=spec.rank, lora_alpha=alpha, lora_dropout=spec.dropout, target_modules=exactly)
    peft.inject_adapter_in_model(config, network, low_cpu_mem_usage=True)
    shared: dict[str, nn.Parameter] = {}
    for name in chosen:
        down: Any = network.get_submodule(f"{name}.lora_A.default")
        down.weight = shared.setdefault(model.adapter_of(name) or name, down.weight)


def train_only(network: nn.Module, patterns: list[str]) -> None:
    """Freeze all but the adapters and what matches."""
    parameters = {stored_name(name): parameter for name, parameter in network.named_parameters()}
    require_matches("train.only", patterns, parameters, "parameter")
    for name, parameter in parameters.items():
        parameter.requires_grad_(is_adapter(name) or matches(name, patterns))
