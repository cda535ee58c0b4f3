"""A network that has its memory, under its engine."""

from __future__ import annotations

import torch

from runner.distributed.shards import Shard, Shards
from runner.hub.weights import WeightSource
from runner.models.meta_device import Unit, swap_data, units
from runner.models.meta_model import MetaModel
from runner.models.quantization import QuantizedLinear
from runner.plugin import Engine


class MaterializedModel:
    """Only one unit is ever whole, before its engine takes it. Frozen weights are set now, and the rest are zeros."""

    def __init__(
        self, meta_model: MetaModel, engine: Engine, frozen: WeightSource, lender: MaterializedModel | None = None
    ) -> None:
        """A `lender` is the same network with whole weights. This one shares its frozen ones."""
        self.meta_model, self.engine, self.module = meta_model, engine, meta_model.network
        for buffer in self.module.buffers():
            buffer.data = buffer.data.to(engine.world.device)
        for unit in units(self.module, meta_model.blocks):
            for path, parameter in unit.parameters.items():
                if lender and meta_model.key(path) not in meta_model.changing:
                    swap_data(parameter, lender.module.get_parameter(path).detach())
                else:
                    swap_data(parameter, torch.zeros(parameter.shape))
            if lender is None:
                self._set_frozen(unit, frozen)
            engine.adopt(unit.module, unit.parameters.values())
        engine.start()
        for block in meta_model.blocks if engine.splits_weights else ():
            block.register_forward_pre_hook(engine.world.activity.advance, prepend=True)
        weights = self.by_key(engine.weights())
        self.parameters = {key: weights[key] for key in meta_model.changing if key in weights}
        """This rank's pieces of those that a checkpoint holds."""

    def by_key(self, shards: Shards) -> Shards:
        return {self.meta_model.key(path): shard for path, shard in shards.items()}

    def buffers(self) -> Shards:
        return {key: Shard.whole(buffer) for key, buffer in self.meta_model.buffers().items()}

    def changing(self) -> Shards:
        return self.parameters | self.buffers()

    def load(self, source: WeightSource) -> None:
        source.fill({key: shard for key, shard in self.changing().items() if key in source.meta_tensors})
        self.engine.release()

    def _set_frozen(self, unit: Unit, frozen: WeightSource) -> None:
        targets: Shards = {}
        layers: dict[str, QuantizedLinear] = {}
        for path, parameter in unit.parameters.items():
            parent, _, leaf = path.rpartition(".")
            if leaf == "packed" and isinstance(layer := self.module.get_submodule(parent), QuantizedLinear):
                key = self.meta_model.key(f"{parent}.weight")
                layers[key], targets[key] = layer, Shard.whole(torch.empty(layer.out_features, layer.in_features))
            elif (key := self.meta_model.key(path)) in self.meta_model.frozen:
                targets[key] = Shard.whole(parameter)
        frozen.fill(targets)
        for key, layer in layers.items():
            layer.pack(targets[key].values.to(self.engine.world.device))
