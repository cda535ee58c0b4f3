"""A recipe's network with its parameters on the meta device, and the units in which it gets its memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from runner.hub.weights import meta_tensor
from runner.plugin import MAIN, Initializer, Manifest
from runner.plugin.draws import seed_torch


class Unit(NamedTuple):
    module: nn.Module
    parameters: dict[str, nn.Parameter]
    """By their names in the whole network."""


def construct(manifest: Manifest, name: str) -> nn.Module:
    """The network as its recipe builds it."""
    seed_torch(torch.device("cpu"), manifest.seed, "init", name)
    return manifest.model.build() if name == MAIN else manifest.objective.build_network(name, manifest)


def initializer_of(manifest: Manifest, name: str) -> Initializer | None:
    return manifest.model.initializer() if name == MAIN else manifest.objective.initializer(name)


def blocks_of(manifest: Manifest, name: str, network: nn.Module) -> list[nn.Module]:
    if name == MAIN:
        return manifest.model.repeated_blocks(network)
    return manifest.objective.repeated_blocks(name, network)


def build_on_meta(manifest: Manifest, name: str) -> nn.Module:
    """Its parameters are float32. Its buffers are real, since nothing would compute them again."""
    with ExitStack() as stack:
        if initializer_of(manifest, name):
            hook = register_module_parameter_registration_hook(_without_memory)  # type: ignore[arg-type]
            stack.callback(hook.remove)
            stack.enter_context(_NoDraws())
        network = construct(manifest, name)
    for parameter in network.parameters():
        swap_data(parameter, meta_tensor(parameter.shape))
    return network


class _NoDraws(TorchFunctionMode):
    """Drawing normal values into a tensor without memory does nothing, but imports sympy for it."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is nn.init.normal_ and keywords["tensor"].is_meta:
            return keywords["tensor"]
        return function(*arguments, **(keywords or {}))


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(meta_tensor(parameter.shape), parameter.requires_grad)


def swap_data(parameter: nn.Parameter, values: Tensor) -> None:
    """Change what a parameter holds, on whichever device. It stays the same object, so ties hold."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))


def enclosing(name: str) -> Iterator[str]:
    """The names of the modules around this one, from the inside out. The last is "", the network."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def units(network: nn.Module, blocks: list[nn.Module]) -> list[Unit]:
    """Each block with what is its alone, then the network with the rest."""
    found = {module: Unit(module, {}) for module in (*blocks, network)}
    named = {name: module for name, module in network.named_modules(remove_duplicate=False) if module in found}
    owners: dict[nn.Parameter, nn.Module] = {}
    for name, parameter in network.named_parameters(remove_duplicate=False):
        owner = next(named[outer] for outer in enclosing(name) if outer in named)
        owners[parameter] = owner if owners.get(parameter, owner) is owner else network
    for name, parameter in network.named_parameters():
        found[owners[parameter]].parameters[name] = parameter
    return list(found.values())
