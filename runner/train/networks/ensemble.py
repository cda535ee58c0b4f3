"""All of a run's networks, with their optimisers and the EMA."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from runner.manifest.kinds import MAIN
from runner.manifest.schema import Manifest, Network
from runner.parallel.engine import T
from runner.parallel.pieces import Pieces
from runner.parallel.world import World
from runner.train.ema import Average
from runner.train.interfaces import EMA
from runner.train.networks.adapters import stored_name
from runner.train.networks.blueprint import blueprints
from runner.train.networks.placed import Placed
from runner.train.optimizer import Optimizer
from runner.train.precision import Formats
from runner.train.weights.sources import Source


class Trained:
    def __init__(self, name: str, placed: Placed, spec: Network) -> None:
        self.placed, self.engine = placed, placed.engine
        parameters = {path: p for path, p in placed.module.named_parameters() if p.requires_grad}
        self.optimizer = Optimizer(name, spec, self.engine, {path: stored_name(path) for path in parameters})
        self.masters = placed.by_key(self.engine.masters())
        self._parameters, self._learning = list(parameters.values()), True

    def set_learning(self, learning: bool) -> None:
        if learning != self._learning:
            self._learning = learning
            for parameter in self._parameters:
                parameter.requires_grad_(learning)


class Ensemble:
    def __init__(self, manifest: Manifest, formats: Formats, world: World) -> None:
        """Nothing has memory until `place`."""
        self._manifest, self._world = manifest, world
        self.blueprints = blueprints(manifest, formats, world.sequence)
        self.modules = {name: blueprint.network for name, blueprint in self.blueprints.items()}
        self.frozen: dict[str, Tensor] = {}
        self.placed: dict[str, Placed] = {}
        for blueprint in self.blueprints.values():
            self.frozen |= blueprint.frozen
            for note in blueprint.notes:
                world.say(note)
            if manifest.train.compile and blueprint.origin == MAIN:
                blueprint.compile()

    def place(self, frozen: Source) -> None:
        manifest, placed = self._manifest, self.placed
        for name, blueprint in self.blueprints.items():
            engine = manifest.parallel.build(name, blueprint.network, self._world)
            lender = placed[MAIN] if name == EMA and not engine.splits_weights else None
            placed[name] = Placed(blueprint, engine, frozen, lender)
        self.trained = {name: Trained(name, placed[name], spec) for name, spec in manifest.trained_networks().items()}
        self.ema = Average(placed[EMA], placed[MAIN], manifest.ema) if manifest.ema else None
        self.is_sharded = any(network.engine.shard_group for network in placed.values())

    def load(self, weights: Source, ema: Source, optimizer: Source | None = None) -> None:
        """What `ema` lacks starts as the weights."""
        for name, network in self.placed.items():
            if name != EMA:
                network.load(weights)
        if self.ema:
            live = self.placed[MAIN].changing()
            for key, piece in self.placed[EMA].changing().items():
                piece.take(live[key])
            self.placed[EMA].load(ema)
        for trained in self.trained.values():
            for key, master in trained.masters.items():
                master.take(trained.placed.parameters[key])
            if optimizer:
                trained.optimizer.load(optimizer)

    def state(self) -> dict[str, Pieces]:
        """This rank's share of a checkpoint's parts. Names are `network/tensor`, and `network/tensor/moment`."""
        parts: dict[str, Pieces] = {"weights": {}, "ema": {}, "optimizer": {}}
        for name, network in self.placed.items():
            part, trained = parts["ema" if name == EMA else "weights"], self.trained.get(name)
            if network.engine.in_first_copy:
                part |= trained.masters if trained else network.parameters
                parts["optimizer"] |= trained.optimizer.state() if trained else {}
            if self._world.is_main:
                part |= network.buffers()
        return parts

    @contextmanager
    def calling(self, names: Collection[str] | None) -> Iterator[Callable[..., Any]]:
        """Gives `run(work, learning, last)`, in which these networks may be called. None stands for all."""
        engines = {name: network.engine for name, network in self.placed.items() if names is None or name in names}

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
