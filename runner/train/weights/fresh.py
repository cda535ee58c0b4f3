"""A network's first weights. They depend on the seed and the names alone, whichever rank makes whichever block."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from runner.manifest.schema import Manifest
from runner.parallel.pieces import Piece, Pieces
from runner.train.draws import seed_torch
from runner.train.networks.adapters import DOWN, is_adapter
from runner.train.networks.skeleton import (
    Unit,
    blocks_of,
    construct,
    enclosing,
    give,
    initializer_of,
    outline,
    skeleton,
    units,
)

_CPU = torch.device("cpu")


class Fresh:
    """Parameters only: a network's buffers are fresh when it is built."""

    def __init__(self, manifest: Manifest, outlines: Mapping[str, Tensor]) -> None:
        self._manifest, self.outlines = manifest, outlines

    def fill(self, targets: Pieces) -> None:
        by_network: dict[str, Pieces] = {}
        for key, piece in targets.items():
            if is_adapter(key):
                piece.take(Piece.whole(self._adapter(key, piece.shape)))
            else:
                name, _, path = key.partition("/")
                by_network.setdefault(name, {})[path] = piece
        for name, pieces in by_network.items():
            self._fill_network(name, pieces)

    def _adapter(self, key: str, shape: tuple[int, ...]) -> Tensor:
        """As peft starts them, so that the network computes what it did without."""
        if not key.endswith(DOWN):
            return torch.zeros(shape)
        seed_torch(_CPU, self._manifest.seed, "init", key)
        if self._manifest.lora and self._manifest.lora.init == "gaussian":
            return torch.randn(shape) / self._manifest.lora.rank
        return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5))

    def _fill_network(self, name: str, targets: Pieces) -> None:
        if initializer_of(self._manifest, name) is None:
            network = construct(self._manifest, name)
            for path, piece in targets.items():
                piece.take(Piece.whole(network.get_parameter(path)))
            return
        network = skeleton(self._manifest, name)
        for number, unit in enumerate(units(network, blocks_of(self._manifest, name, network))):
            if wanted := unit.parameters.keys() & targets.keys():
                self._initialize(name, network, unit, number)
                for path in wanted:
                    targets[path].take(Piece.whole(unit.parameters[path]))
                for parameter in unit.parameters.values():
                    give(parameter, outline(parameter.shape))

    @torch.no_grad()
    def _initialize(self, name: str, network: nn.Module, unit: Unit, number: int) -> None:
        initializer = initializer_of(self._manifest, name)
        assert initializer
        for parameter in unit.parameters.values():
            give(parameter, torch.full(parameter.shape, math.nan))
        modules = {outer for path in unit.parameters for outer in enclosing(path)}
        # A module's name begins with its parent's, so children come first.
        for module in sorted(modules, reverse=True):
            seed_torch(_CPU, self._manifest.seed, "init", name, number, module)
            initializer(network, module)
        if missed := [path for path, parameter in unit.parameters.items() if parameter.isnan().any()]:
            raise RuntimeError(f"The initializer of the {name} gives no values to {missed[0]}.")


def build_network(manifest: Manifest, name: str) -> nn.Module:
    """The recipe's whole network on the host, with the weights that a run starts from."""
    network = skeleton(manifest, name)
    for parameter in network.parameters():
        give(parameter, torch.empty(parameter.shape))
    Fresh(manifest, {}).fill({f"{name}/{path}": Piece.whole(p) for path, p in network.named_parameters()})
    return network
