"""A network that has its memory, under its engine."""

from __future__ import annotations

import torch

from runner.parallel.engine import Engine
from runner.parallel.pieces import Piece, Pieces
from runner.train.networks.blueprint import Blueprint
from runner.train.networks.packed import PackedLinear
from runner.train.networks.skeleton import Unit, give, units
from runner.train.weights.sources import Source


class Placed:
    """Only one unit is ever whole, before its engine takes it. Frozen weights are set now, and the rest are zeros."""

    def __init__(self, blueprint: Blueprint, engine: Engine, frozen: Source, lender: Placed | None = None) -> None:
        """A `lender` is the same network with whole weights. This one shares its frozen ones."""
        self.blueprint, self.engine, self.module = blueprint, engine, blueprint.network
        for buffer in self.module.buffers():
            buffer.data = buffer.data.to(engine.world.device)
        for unit in units(self.module, blueprint.blocks):
            for path, parameter in unit.parameters.items():
                if lender and blueprint.key(path) not in blueprint.changing:
                    give(parameter, lender.module.get_parameter(path).detach())
                else:
                    give(parameter, torch.zeros(parameter.shape))
            if lender is None:
                self._set_frozen(unit, frozen)
            engine.adopt(unit.module, unit.parameters.values())
        engine.start()
        for block in blueprint.blocks if engine.splits_weights else ():
            block.register_forward_pre_hook(engine.world.activity.advance, prepend=True)
        weights = self.by_key(engine.weights())
        self.parameters = {key: weights[key] for key in blueprint.changing if key in weights}
        """This rank's pieces of those that a checkpoint holds."""

    def by_key(self, pieces: Pieces) -> Pieces:
        return {self.blueprint.key(path): piece for path, piece in pieces.items()}

    def buffers(self) -> Pieces:
        return {key: Piece.whole(buffer) for key, buffer in self.blueprint.buffers().items()}

    def changing(self) -> Pieces:
        return self.parameters | self.buffers()

    def load(self, source: Source) -> None:
        source.fill({key: piece for key, piece in self.changing().items() if key in source.outlines})
        self.engine.release()

    def _set_frozen(self, unit: Unit, frozen: Source) -> None:
        targets: Pieces = {}
        layers: dict[str, PackedLinear] = {}
        for path, parameter in unit.parameters.items():
            parent, _, leaf = path.rpartition(".")
            if leaf == "packed" and isinstance(layer := self.module.get_submodule(parent), PackedLinear):
                key = self.blueprint.key(f"{parent}.weight")
                layers[key], targets[key] = layer, Piece.whole(torch.empty(layer.out_features, layer.in_features))
            elif (key := self.blueprint.key(path)) in self.blueprint.frozen:
                targets[key] = Piece.whole(parameter)
        frozen.fill(targets)
        for key, layer in layers.items():
            layer.pack(targets[key].values.to(self.engine.world.device))
