"""Allocates a meta model's parameters and hands them to its parallel strategy."""

from __future__ import annotations

import torch

from runner.distributed.shards import Shard, Shards
from runner.hub.weights import WeightSource
from runner.models.meta_device import BlockParameters, parameters_by_block, swap_data
from runner.models.meta_model import MetaModel
from runner.models.offloading import BlockOffloader, offloaded_parameters
from runner.models.quantization import QuantizedLinear
from runner.plugin import Engine


class MaterializedModel:
    """A network that has real memory, managed by a strategy's engine.

    Parameters are allocated one block at a time, and the engine shards each block before the next one is allocated.
    Frozen weights are read from `frozen` on the way. Trained weights are zeros until `load` is called.
    On a GPU, the blocks of `train.offload_blocks` keep their frozen weights in host memory.
    """

    def __init__(
        self,
        meta_model: MetaModel,
        engine: Engine,
        frozen: WeightSource,
        *,
        share_with: MaterializedModel | None = None,
        offload_activations: bool = False,
    ) -> None:
        """`share_with` is an unsharded copy of the same network, whose frozen weights this one reuses."""
        self.meta_model, self.engine, self.module = meta_model, engine, meta_model.network
        for buffer in self.module.buffers():
            buffer.data = buffer.data.to(engine.world.device)
        device = engine.world.device
        offloaded = {group.module: group for group in offloaded_parameters(meta_model) if device.type == "cuda"}
        self.offloader: BlockOffloader | None = None
        if offloaded:
            self.offloader = (
                share_with.offloader if share_with else BlockOffloader(device, activations=offload_activations)
            )
        for group in parameters_by_block(self.module, meta_model.blocks):
            self._allocate(group, offloaded.get(group.module), frozen, share_with)
        engine.start()
        # Each block waits on a collective, so hang detection counts block calls to find the rank that lags.
        for block in meta_model.blocks if engine.splits_weights else ():
            block.register_forward_pre_hook(engine.world.activity.advance, prepend=True)
        weights = self.by_key(engine.weights())
        self.parameters = {key: weights[key] for key in meta_model.changing if key in weights}
        """This rank's shards of the parameters that a checkpoint holds, by checkpoint name."""

    def by_key(self, shards: Shards) -> Shards:
        """Rename shards from their names in the network to their names in a checkpoint."""
        return {self.meta_model.key(path): shard for path, shard in shards.items()}

    def buffers(self) -> Shards:
        return {key: Shard.whole(buffer) for key, buffer in self.meta_model.buffers().items()}

    def state(self) -> Shards:
        """Return this rank's shards of the trained parameters, and the persistent buffers."""
        return self.parameters | self.buffers()

    def load(self, source: WeightSource) -> None:
        """Copy in the trained parameters and the buffers that `source` has. The others are left as they are."""
        source.fill({key: shard for key, shard in self.state().items() if key in source.meta_tensors})
        self.engine.release()

    def release(self) -> None:
        """Free the weights that a forward and backward pass gathered from other ranks or loaded from the host."""
        self.engine.release()
        if self.offloader:
            self.offloader.release()

    def _allocate(
        self,
        group: BlockParameters,
        offloaded: BlockParameters | None,
        frozen: WeightSource,
        share_with: MaterializedModel | None,
    ) -> None:
        """Give memory to one block, or to the root. The engine gets the parameters that are not `offloaded`."""
        if self.offloader and offloaded and share_with is None:
            self.offloader.allocate(offloaded)
        on_host = offloaded.parameters if offloaded else {}
        for path, parameter in group.parameters.items():
            if share_with and self.meta_model.key(path) not in self.meta_model.changing:
                swap_data(parameter, share_with.module.get_parameter(path).detach())
            elif path not in on_host:
                swap_data(parameter, torch.zeros(parameter.shape))
        if share_with is None:
            self._set_frozen(group, frozen)
        if self.offloader and offloaded:
            self.offloader.attach(offloaded, shared=share_with is not None)
        self.engine.adopt(group.module, [p for path, p in group.parameters.items() if path not in on_host])

    def _set_frozen(self, group: BlockParameters, frozen: WeightSource) -> None:
        """Read a block's frozen weights, and quantize those of its quantized layers."""
        targets: Shards = {}
        layers: dict[str, QuantizedLinear] = {}
        for path, parameter in group.parameters.items():
            parent, _, leaf = path.rpartition(".")
            if leaf == "packed" and isinstance(layer := self.module.get_submodule(parent), QuantizedLinear):
                key = self.meta_model.key(f"{parent}.weight")
                layers[key], targets[key] = layer, Shard.whole(torch.empty(layer.out_features, layer.in_features))
            elif (key := self.meta_model.key(path)) in self.meta_model.frozen:
                targets[key] = Shard.whole(parameter)
        frozen.fill(targets)
        for key, layer in layers.items():
            layer.quantize(targets[key].values.to(self.engine.world.device))
