"""Builds a recipe's network with its parameters on the meta device, and groups those parameters by block."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from runner.hub.weights import meta_tensor
from runner.plugin import MAIN, Initializer, Manifest
from runner.plugin.draws import seed_torch

T = TypeVar("T")


class BlockParameters(NamedTuple):
    """Parameters that are allocated, initialized and sharded together: those of one block, or those of the root."""

    module: nn.Module
    parameters: dict[str, nn.Parameter]
    """Keyed by their names in the whole network."""


def evenly_spaced(blocks: Sequence[T], fraction: float) -> list[T]:
    """Return this fraction of the blocks, rounded up and evenly spaced, starting with the first."""
    return [block for n, block in enumerate(blocks) if math.ceil((n + 1) * fraction) > math.ceil(n * fraction)]


def build_from_recipe(manifest: Manifest, name: str) -> nn.Module:
    """Seed torch and call the recipe's builder for the network with this name."""
    seed_torch(torch.device("cpu"), manifest.seed, "init", name)
    return manifest.model.build() if name == MAIN else manifest.objective.build_network(name, manifest)


def initializer_of(manifest: Manifest, name: str) -> Initializer | None:
    return manifest.model.initializer() if name == MAIN else manifest.objective.initializer(name)


def blocks_of(manifest: Manifest, name: str, network: nn.Module) -> list[nn.Module]:
    if name == MAIN:
        return manifest.model.repeated_blocks(network)
    return manifest.objective.repeated_blocks(name, network)


def build_on_meta(manifest: Manifest, name: str) -> nn.Module:
    """Build a network whose parameters are float32 meta tensors.

    If the recipe has an initializer, each parameter moves to the meta device as soon as it is registered. Otherwise
    the network is built whole first. Buffers keep their real values, because nothing would compute them again.
    """
    has_initializer = initializer_of(manifest, name) is not None
    with register_module_parameter_registration_hook(_to_meta) if has_initializer else nullcontext():  # type: ignore[arg-type]
        network = build_from_recipe(manifest, name)
    for parameter in network.parameters():
        swap_data(parameter, meta_tensor(parameter.shape))
    return network


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(meta_tensor(parameter.shape), parameter.requires_grad)


def swap_data(parameter: nn.Parameter, values: Tensor) -> None:
    """Replace a parameter's data, even across devices. It stays the same object, so tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))


def tied_names(network: nn.Module) -> dict[str, str]:
    """Return the first name of each tied parameter, by its other names."""
    first: dict[nn.Parameter, str] = {}
    parameters = network.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in parameters if first.setdefault(parameter, name) != name}


def ancestor_names(name: str) -> Iterator[str]:
    """Yield the names of the modules that contain `name`, innermost first. The last one is "", the root."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def parameters_by_block(network: nn.Module, blocks: list[nn.Module]) -> list[BlockParameters]:
    """Group the parameters by block. Shared and remaining ones go to the root, which comes last."""
    groups = {module: BlockParameters(module, {}) for module in (*blocks, network)}
    by_name = {name: module for name, module in network.named_modules(remove_duplicate=False) if module in groups}
    owners: dict[nn.Parameter, nn.Module] = {}
    for name, parameter in network.named_parameters(remove_duplicate=False):
        owner = next(by_name[ancestor] for ancestor in ancestor_names(name) if ancestor in by_name)
        owners[parameter] = owner if owners.get(parameter, owner) is owner else network
    for name, parameter in network.named_parameters():
        groups[owners[parameter]].parameters[name] = parameter
    return list(groups.values())
