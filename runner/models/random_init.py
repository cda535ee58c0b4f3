"""A network's first weights. They depend on the seed and the names alone, whichever rank makes whichever block."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from runner.distributed.shards import Shard, Shards
from runner.hub.lora import LORA_A, is_adapter
from runner.hub.weights import meta_tensor
from runner.models.meta_device import (
    Unit,
    blocks_of,
    build_on_meta,
    construct,
    enclosing,
    initializer_of,
    swap_data,
    units,
)
from runner.plugin import Manifest
from runner.plugin.draws import seed_torch

_CPU = torch.device("cpu")


class RandomInit:
    """Parameters only: a network's buffers are fresh when it is built."""

    def __init__(self, manifest: Manifest, meta_tensors: Mapping[str, Tensor]) -> None:
        self._manifest, self.meta_tensors = manifest, meta_tensors

    def fill(self, targets: Shards) -> None:
        by_network: dict[str, Shards] = {}
        for key, shard in targets.items():
            if is_adapter(key):
                shard.copy_from(Shard.whole(self._adapter(key, shard.shape)))
            else:
                name, _, path = key.partition("/")
                by_network.setdefault(name, {})[path] = shard
        for name, shards in by_network.items():
            self._fill_network(name, shards)

    def _adapter(self, key: str, shape: tuple[int, ...]) -> Tensor:
        """As peft starts them, so that the network computes what it did without."""
        if not key.endswith(LORA_A):
            return torch.zeros(shape)
        seed_torch(_CPU, self._manifest.seed, "init", key)
        if self._manifest.lora and self._manifest.lora.init == "gaussian":
            return torch.randn(shape) / self._manifest.lora.rank
        return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5))

    def _fill_network(self, name: str, targets: Shards) -> None:
        if initializer_of(self._manifest, name) is None:
            network = construct(self._manifest, name)
            for path, shard in targets.items():
                shard.copy_from(Shard.whole(network.get_parameter(path)))
            return
        network = build_on_meta(self._manifest, name)
        for number, unit in enumerate(units(network, blocks_of(self._manifest, name, network))):
            if wanted := unit.parameters.keys() & targets.keys():
                self._initialize(name, network, unit, number)
                for path in wanted:
                    targets[path].copy_from(Shard.whole(unit.parameters[path]))
                for parameter in unit.parameters.values():
                    swap_data(parameter, meta_tensor(parameter.shape))

    @torch.no_grad()
    def _initialize(self, name: str, network: nn.Module, unit: Unit, number: int) -> None:
        initializer = initializer_of(self._manifest, name)
        assert initializer
        for parameter in unit.parameters.values():
            swap_data(parameter, torch.full(parameter.shape, math.nan))
        modules = {outer for path in unit.parameters for outer in enclosing(path)}
        # A module's name begins with its parent's, so children come first.
        for module in sorted(modules, reverse=True):
            seed_torch(_CPU, self._manifest.seed, "init", name, number, module)
            initializer(network, module)
        if missed := [path for path, parameter in unit.parameters.items() if parameter.isnan().any()]:
            raise RuntimeError(f"The initializer of the {name} gives no values to {missed[0]}.")


def build_network(manifest: Manifest, name: str) -> nn.Module:
    """The recipe's whole network on the host, with the weights that a run starts from."""
    network = build_on_meta(manifest, name)
    for parameter in network.parameters():
        swap_data(parameter, torch.empty(parameter.shape))
    RandomInit(manifest, {}).fill({f"{name}/{path}": Shard.whole(p) for path, p in network.named_parameters()})
    return network
