"""Random initial weights that depend only on the seed and the parameter names, not on how the ranks shard them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from runner.distributed.shards import Shard, Shards
from runner.errors import UserError
from runner.hub.lora import DORA_MAGNITUDE, LOKR_W2, LOKR_W2_B, LORA_B, is_adapter
from runner.hub.weights import BATCH_BYTES, ChainedWeights, WeightSource, batches, meta_tensor, read_tensors
from runner.models.meta_device import (
    BlockParameters,
    ancestor_names,
    blocks_of,
    build_from_recipe,
    build_on_meta,
    initializer_of,
    parameters_by_block,
    swap_data,
)
from runner.plugin import Manifest
from runner.plugin.draws import seed_torch

_CPU = torch.device("cpu")


class RandomInit:
    """A weight source that initializes parameters on demand. Buffers get their values when the network is built.

    If the recipe has an initializer, only the blocks that this rank needs are initialized, one at a time. Otherwise the
    recipe builds the whole network.
    """

    def __init__(self, manifest: Manifest, meta_tensors: Mapping[str, Tensor], *loaded: WeightSource) -> None:
        """`loaded` are the sources that take precedence over this one. DoRA's magnitudes depend on their weights."""
        self._manifest, self.meta_tensors, self._loaded = manifest, meta_tensors, loaded

    def fill(self, targets: Shards) -> None:
        by_network: dict[str, Shards] = {}
        magnitudes: Shards = {}
        for key, shard in targets.items():
            if key.endswith(DORA_MAGNITUDE):
                magnitudes[f"{key.removesuffix(DORA_MAGNITUDE)}.weight"] = shard
            elif is_adapter(key):
                shard.copy_from(Shard.whole(self._adapter(key, shard.shape)))
            else:
                name, _, path = key.partition("/")
                by_network.setdefault(name, {})[path] = shard
        for name, shards in by_network.items():
            self._fill_network(name, shards)
        if magnitudes:
            self._fill_magnitudes(magnitudes)

    def _fill_magnitudes(self, targets: Shards) -> None:
        """Fill DoRA's magnitudes, given by the names of their layers' weights, with each output channel's norm."""
        base = ChainedWeights(*self._loaded, self)
        for batch in batches({key: base.meta_tensors[key].float() for key in targets}, BATCH_BYTES):
            for key, weight in read_tensors(base, batch).items():
                norms = weight.flatten(1).norm(dim=1)
                if not norms.all():
                    raise UserError(
                        f"DoRA divides by the norm of each row of {key.partition('/')[2]}, and one of them is zero. "
                        'Leave that layer out of lora.targets, or use lora.method = "lora".'
                    )
                targets[key].copy_from(Shard.whole(norms.view(targets[key].shape)))

    def _adapter(self, key: str, shape: tuple[int, ...]) -> Tensor:
        """Initialize an adapter's matrix as peft does. B, or LoKr's last factor, is zero, so it starts as a no-op."""
        if key.endswith((LORA_B, LOKR_W2, LOKR_W2_B)):
            return torch.zeros(shape)
        seed_torch(_CPU, self._manifest.seed, "init", key)
        if self._manifest.lora and self._manifest.lora.init == "gaussian":
            return torch.randn(shape) / self._manifest.lora.rank
        return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5))

    def _fill_network(self, name: str, targets: Shards) -> None:
        if initializer_of(self._manifest, name) is None:
            network = build_from_recipe(self._manifest, name)
            for path, shard in targets.items():
                shard.copy_from(Shard.whole(network.get_parameter(path)))
            return
        network = build_on_meta(self._manifest, name)
        for number, group in enumerate(parameters_by_block(network, blocks_of(self._manifest, name, network))):
            if needed := group.parameters.keys() & targets.keys():
                self._initialize(name, network, group, number)
                for path in needed:
                    targets[path].copy_from(Shard.whole(group.parameters[path]))
                for parameter in group.parameters.values():
                    swap_data(parameter, meta_tensor(parameter.shape))

    @torch.no_grad()
    def _initialize(self, name: str, network: nn.Module, group: BlockParameters, number: int) -> None:
        """Allocate one block's parameters and run the initializer on each module that contains one of them."""
        initializer = initializer_of(self._manifest, name)
        assert initializer
        for parameter in group.parameters.values():
            swap_data(parameter, torch.full(parameter.shape, math.nan))
        modules = {ancestor for path in group.parameters for ancestor in ancestor_names(path)}
        # A module's name starts with its parent's, so the reverse order visits children first.
        for module in sorted(modules, reverse=True):
            seed_torch(_CPU, self._manifest.seed, "init", name, number, module)
            initializer(network, module)
        if uninitialized := [path for path, parameter in group.parameters.items() if parameter.isnan().any()]:
            raise RuntimeError(f"The initializer of the {name} does not initialize {uninitialized[0]}.")


def build_network(manifest: Manifest, name: str) -> nn.Module:
    """Return the recipe's whole network on the CPU, with the random weights that a run starts from."""
    network = build_on_meta(manifest, name)
    for parameter in network.parameters():
        swap_data(parameter, torch.empty(parameter.shape))
    RandomInit(manifest, {}).fill({f"{name}/{path}": Shard.whole(p) for path, p in network.named_parameters()})
    return network
