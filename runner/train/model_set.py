"""All of a run's networks, with their optimizers and the EMA."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from runner.checkpoint.load import TrainedWeights
from runner.distributed.shards import Shards
from runner.distributed.world import World
from runner.hub.weights import WeightSource
from runner.models.lora import stored_name
from runner.models.materialize import MaterializedModel
from runner.models.meta_model import MetaModel
from runner.models.offloading import require_offloadable
from runner.plugin import EMA_NETWORK, MAIN, Manifest
from runner.plugin.config.manifest import Network
from runner.train.ema import EMA
from runner.train.optimizer import Optimizer

T = TypeVar("T")


class TrainedNetwork:
    """A network that has an optimizer."""

    def __init__(self, name: str, materialized: MaterializedModel, spec: Network) -> None:
        self.materialized, self.engine = materialized, materialized.engine
        parameters = {path: p for path, p in materialized.module.named_parameters() if p.requires_grad}
        self.optimizer = Optimizer(name, spec, self.engine, {path: stored_name(path) for path in parameters})
        self.masters = materialized.by_key(self.engine.masters())
        """This rank's shards of the float32 master weights, which the optimizer updates."""
        self._parameters, self._requires_grad = list(parameters.values()), True

    def set_requires_grad(self, requires_grad: bool) -> None:
        if requires_grad != self._requires_grad:
            self._requires_grad = requires_grad
            for parameter in self._parameters:
                parameter.requires_grad_(requires_grad)


class ModelSet:
    """The main network, its EMA copy and the objective's auxiliary networks, each under its parallel strategy.

    The constructor allocates the networks, reads their frozen weights and builds the optimizers. The trained weights
    are zeros until `load` is called. `state` and `load` play the roles of `state_dict` and `load_state_dict`.
    """

    def __init__(
        self, *, manifest: Manifest, meta_models: Mapping[str, MetaModel], frozen_weights: WeightSource, world: World
    ) -> None:
        self._world, self.meta_models = world, meta_models
        self.modules = {name: meta_model.network for name, meta_model in meta_models.items()}
        self.materialized: dict[str, MaterializedModel] = {}
        require_offloadable(meta_models.values())
        for name, meta_model in meta_models.items():
            for note in meta_model.notes:
                world.say(note)
            if manifest.train.compile and meta_model.origin == MAIN:
                meta_model.compile(dynamic=not manifest.model.static_shapes)
            engine = manifest.parallel.build(name, meta_model.network, world)
            share_with = self.materialized[MAIN] if name == EMA_NETWORK and not engine.splits_weights else None
            self.materialized[name] = MaterializedModel(
                meta_model,
                engine,
                frozen_weights,
                share_with=share_with,
                offload_activations=manifest.train.offload_activations,
            )
            if (offloader := self.materialized[name].offloader) and share_with is None:
                world.say(f"The {name} {offloader.summary()}.")
        self.trained = {
            name: TrainedNetwork(name, self.materialized[name], spec)
            for name, spec in manifest.trained_networks().items()
        }
        self.ema = EMA(self.materialized[EMA_NETWORK], self.materialized[MAIN], manifest.ema) if manifest.ema else None
        self.is_sharded = any(network.engine.shard_group for network in self.materialized.values())

    def load(self, source: TrainedWeights) -> None:
        """Copy this rank's shards of the weights, the EMA and the optimizer state from `source`."""
        for name, network in self.materialized.items():
            if name != EMA_NETWORK:
                network.load(source.weights)
        if self.ema:
            live = self.materialized[MAIN].state()
            for key, shard in self.materialized[EMA_NETWORK].state().items():
                shard.copy_from(live[key])
            self.materialized[EMA_NETWORK].load(source.ema)
        for trained in self.trained.values():
            for key, master in trained.masters.items():
                master.copy_from(trained.materialized.parameters[key])
            if source.optimizer:
                trained.optimizer.load(source.optimizer)

    def state(self) -> dict[str, Shards]:
        """Return the shards that this rank writes into each part of a checkpoint.

        Weights are named `network/tensor`, and optimizer state `network/tensor/key`.
        """
        parts: dict[str, Shards] = {"weights": {}, "ema": {}, "optimizer": {}}
        for name, network in self.materialized.items():
            part, trained = parts["ema" if name == EMA_NETWORK else "weights"], self.trained.get(name)
            if network.engine.in_first_copy:
                part |= trained.masters if trained else network.parameters
                parts["optimizer"] |= trained.optimizer.state() if trained else {}
            if self._world.is_main:
                part |= network.buffers()
        return parts

    @contextmanager
    def calling(self, names: Collection[str] | None) -> Iterator[Callable[..., Any]]:
        """Yield `run(forward, trained, last)`, which calls `forward` with these networks ready. None means all.

        `trained` names the networks that get gradients from the backward pass that follows, and `last` those for
        which it is the step's last. Gathered and offloaded weights are released when the block ends.
        """
        called = {name: network for name, network in self.materialized.items() if names is None or name in names}

        def run(forward: Callable[[], T], trained: Collection[str] = (), last: Collection[str] = ()) -> T:
            for name, network in called.items():
                forward = partial(network.engine.run, forward, learning=name in trained, last=name in last)
            return forward()

        yield run
        for network in called.values():
            network.release()

    def enable_gradients_only(self, names: Collection[str]) -> None:
        """Let these networks' trained parameters require gradients, and freeze those of the others."""
        for name, network in self.trained.items():
            network.set_requires_grad(name in names)

    def set_training_mode(self, training: bool) -> None:
        """Call `train(training)` on the networks that have optimizers. The others always stay in eval mode."""
        for name in self.trained:
            self.modules[name].train(training)
