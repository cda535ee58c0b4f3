"""All of a run's networks, with their optimisers and the EMA."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from runner.distributed.shards import Shards
from runner.distributed.world import World
from runner.hub.weights import WeightSource
from runner.models.lora import stored_name
from runner.models.materialize import MaterializedModel
from runner.models.meta_model import build_meta_models
from runner.plugin import EMA_NETWORK, MAIN, Manifest
from runner.plugin.config.manifest import Network
from runner.plugin.engine import T
from runner.train.ema import EMA
from runner.train.optimizer import Optimizer
from runner.train.precision import PrecisionPolicy


class Trained:
    def __init__(self, name: str, materialized: MaterializedModel, spec: Network) -> None:
        self.materialized, self.engine = materialized, materialized.engine
        parameters = {path: p for path, p in materialized.module.named_parameters() if p.requires_grad}
        self.optimizer = Optimizer(name, spec, self.engine, {path: stored_name(path) for path in parameters})
        self.masters = materialized.by_key(self.engine.masters())
        self._parameters, self._learning = list(parameters.values()), True

    def set_learning(self, learning: bool) -> None:
        if learning != self._learning:
            self._learning = learning
            for parameter in self._parameters:
                parameter.requires_grad_(learning)


class ModelSet:
    def __init__(self, manifest: Manifest, formats: PrecisionPolicy, world: World) -> None:
        """Nothing has memory until `place`."""
        self._manifest, self._world = manifest, world
        self.meta_models = build_meta_models(manifest, formats, world.sequence)
        self.modules = {name: meta_model.network for name, meta_model in self.meta_models.items()}
        self.frozen: dict[str, Tensor] = {}
        self.materialized: dict[str, MaterializedModel] = {}
        for meta_model in self.meta_models.values():
            self.frozen |= meta_model.frozen
            for note in meta_model.notes:
                world.say(note)
            if manifest.train.compile and meta_model.origin == MAIN:
                meta_model.compile()

    def place(self, frozen: WeightSource) -> None:
        manifest, materialized = self._manifest, self.materialized
        for name, meta_model in self.meta_models.items():
            engine = manifest.parallel.build(name, meta_model.network, self._world)
            lender = materialized[MAIN] if name == EMA_NETWORK and not engine.splits_weights else None
            materialized[name] = MaterializedModel(meta_model, engine, frozen, lender)
        self.trained = {
            name: Trained(name, materialized[name], spec) for name, spec in manifest.trained_networks().items()
        }
        self.ema = EMA(materialized[EMA_NETWORK], materialized[MAIN], manifest.ema) if manifest.ema else None
        self.is_sharded = any(network.engine.shard_group for network in materialized.values())

    def load(self, weights: WeightSource, ema: WeightSource, optimizer: WeightSource | None = None) -> None:
        """What `ema` lacks starts as the weights."""
        for name, network in self.materialized.items():
            if name != EMA_NETWORK:
                network.load(weights)
        if self.ema:
            live = self.materialized[MAIN].changing()
            for key, shard in self.materialized[EMA_NETWORK].changing().items():
                shard.copy_from(live[key])
            self.materialized[EMA_NETWORK].load(ema)
        for trained in self.trained.values():
            for key, master in trained.masters.items():
                master.copy_from(trained.materialized.parameters[key])
            if optimizer:
                trained.optimizer.load(optimizer)

    def state(self) -> dict[str, Shards]:
        """This rank's share of a checkpoint's parts. Names are `network/tensor`, and `network/tensor/moment`."""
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
        """Gives `run(work, learning, last)`, in which these networks may be called. None stands for all."""
        engines = {
            name: network.engine for name, network in self.materialized.items() if names is None or name in names
        }

        def run(work: Callable[[], T], learning: Collection[str] = (), last: Collection[str] = ()) -> T:
            for name, engine in engines.items():
                work = partial(engine.run, work, learning=name in learning, last=name in last)
            return work()

        yield run
        for engine in engines.values():
            engine.release()

    def learn_only(self, names: Collection[str]) -> None:
        for name, network in self.trained.items():
            network.set_learning(name in names)

    def set_training_mode(self, training: bool) -> None:
        for name in self.trained:
            self.modules[name].train(training)
