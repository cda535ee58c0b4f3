"""Selects which of the main network's parameters train: LoRA adapters, and those that `train.only` matches."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import UserError, suggest
from runner.hub.lora import is_adapter, matches
from runner.models.quantization import QuantizedLinear
from runner.plugin import Lora, ModelSpec

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_PEFT_PARTS = re.compile(r"\.base_layer(?=\.|$)|(\.lora_(?:A|B|magnitude_vector)|\.lokr_\w+)\.default(?=\.|$)")


def stored_name(name: str) -> str:
    """Return a parameter's name without the ".base_layer" and ".default" that peft's wrappers insert.

    Checkpoints, exports and the manifest's patterns all use these names.
    """
    return _PEFT_PARTS.sub(r"\1", name)


def require_matches(key: str, patterns: Iterable[str], names: Collection[str], what: str) -> None:
    """Raise a UserError if a pattern of the manifest's `key` matches none of `names`, each of which is a `what`."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            prefixes = {f"{first}.*" if rest else first for first, _, rest in (name.partition(".") for name in names)}
            raise UserError(f'{key}: "{pattern}" matches no {what}. {suggest(pattern, prefixes, "These would")}')


def adaptable_layers(network: nn.Module, *, convolutions: bool, method: str = "lora") -> dict[str, nn.Module]:
    """Return the layers that can have an adapter, by name.

    peft cannot merge the adapter of a grouped convolution, nor construct one for a subclass. Its LoKr is a Kronecker
    product over the channels only for two-dimensional convolutions.
    """
    kinds = () if not convolutions else (nn.Conv2d,) if method == "lokr" else CONVOLUTIONS
    return {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear) or (type(module) in kinds and module.groups == 1)
    }


def add_adapters(network: nn.Module, blocks: list[nn.Module], spec: Lora, model: ModelSpec) -> None:
    """Wrap the targeted layers in peft's layers. Those with the same adapter name share A, if `spec` allows it."""
    targets = targeted_layers(network, blocks, spec, model)
    _require_effect(network, targets, spec)
    import peft

    from runner.models.lora_layers import use_faster_forward

    # peft treats a list of names as suffixes, which could match more layers.
    common: dict[str, Any] = {"r": spec.rank, "target_modules": "|".join(map(re.escape, targets))}
    alpha: Any = spec.alpha or spec.rank
    config = (
        peft.LoKrConfig(alpha=alpha, decompose_factor=spec.factor or -1, **common)
        if spec.method == "lokr"
        else peft.LoraConfig(lora_alpha=alpha, lora_dropout=spec.dropout, use_dora=spec.method == "dora", **common)
    )
    try:
        peft.inject_adapter_in_model(config, network, low_cpu_mem_usage=True)
    except ValueError as error:
        raise UserError(f"peft cannot adapt these layers, so choose others with lora.targets. {error}") from error
    shared: dict[str, nn.Parameter] = {}
    for name in targets:
        layer: Any = network.get_submodule(name)
        if spec.method == "lokr":
            # peft skips the adapter unless a random number exceeds this. At 0, a draw of exactly 0 would skip it.
            layer.module_dropout["default"] = -1.0
            continue
        if spec.method == "dora":
            layer.lora_magnitude_vector["default"].register_forward_pre_hook(_prepare_dora, with_kwargs=True)
        else:
            use_faster_forward(layer)
        if spec.share_fused:
            lora_a = layer.lora_A["default"]
            lora_a.weight = shared.setdefault(model.adapter_of(name) or name, lora_a.weight)


def targeted_layers(network: nn.Module, blocks: list[nn.Module], spec: Lora, model: ModelSpec) -> list[str]:
    """Return the names of the layers to adapt.

    Without `lora.targets`, these are the linear layers for which the model names an adapter, or else all linear layers
    in its blocks. `lora.convolutions` adds the convolutions in the blocks.
    """
    layers = adaptable_layers(network, convolutions=spec.convolutions, method=spec.method)
    linear = {name for name, module in layers.items() if isinstance(module, nn.Linear)}
    convolutions = [name for name, module in network.named_modules() if isinstance(module, CONVOLUTIONS)]
    for pattern in spec.targets:
        if any(fnmatchcase(name, pattern) for name in convolutions) and not any(
            fnmatchcase(n, pattern) for n in layers
        ):
            remedy = (
                f"Only {_supported_convolutions(spec)} can." if spec.convolutions else "Set lora.convolutions = true."
            )
            raise UserError(f'lora.targets: "{pattern}" matches only convolutions, which get no adapter. {remedy}')
    require_matches("lora.targets", spec.targets, layers, "linear layer" + " or convolution" * spec.convolutions)
    if spec.targets:
        return [name for name in layers if matches(name, spec.targets)]
    modules = {module for block in blocks or [network] for module in block.modules()}
    in_blocks = {name for name, module in layers.items() if module in modules}
    defaults = ({name for name in linear if model.adapter_of(name)} or linear & in_blocks) | (in_blocks - linear)
    return [name for name in layers if name in defaults]


def _require_effect(network: nn.Module, targets: list[str], spec: Lora) -> None:
    """Raise a UserError if `[lora]` or `lora.convolutions` would adapt nothing."""
    if spec.convolutions and all(isinstance(network.get_submodule(name), nn.Linear) for name in targets):
        where = "that lora.targets matches" if spec.targets else "in this model's blocks"
        raise UserError(
            f"lora.convolutions would do nothing: it adapts {_supported_convolutions(spec)}, and there is none "
            f"{where}. Name one in lora.targets, or set it to false."
        )
    if not targets:
        has_convolutions = any(isinstance(module, CONVOLUTIONS) for module in network.modules())
        remedy = " Set lora.convolutions = true." * has_convolutions
        raise UserError(f"[lora] would do nothing, since this model's blocks have no linear layer.{remedy}")


def _supported_convolutions(spec: Lora) -> str:
    return f"plain {'Conv2d' if spec.method == 'lokr' else 'Conv1d, Conv2d and Conv3d'} layers without groups"


def _prepare_dora(module: nn.Module, arguments: tuple[Tensor], keywords: dict[str, Any]) -> Any:
    """Forward pre-hook that gives peft's DoRA the base layer's weight, and has it compute the norms in float32."""
    if isinstance(base := keywords["base_layer"], QuantizedLinear):
        dequantized = SimpleNamespace(weight=base.dequantize(base.packed, torch.float32), bias=base.bias)
        keywords = keywords | {"base_layer": dequantized}
    # peft casts the weight to the input's dtype, which has 16 bits if FSDP gathers the adapter in them.
    return (arguments[0].float(),), keywords


def train_only(network: nn.Module, patterns: list[str]) -> None:
    """Freeze every parameter except the LoRA adapters and those that match `patterns`."""
    parameters = {stored_name(name): parameter for name, parameter in network.named_parameters(remove_duplicate=False)}
    require_matches("train.only", patterns, parameters, "parameter")
    by_first_name = {stored_name(name): parameter for name, parameter in network.named_parameters()}
    trained = {parameter for name, parameter in by_first_name.items() if is_adapter(name) or matches(name, patterns)}
    # A tied parameter's other names count only for a pattern that matches nothing else, so that a stored run whose
    # pattern also happens to match one keeps training the same parameters.
    others = [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in by_first_name)]
    trained |= {parameter for name, parameter in parameters.items() if matches(name, others)}
    for parameter in parameters.values():
        parameter.requires_grad_(parameter in trained)
