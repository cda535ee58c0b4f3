"""Builds a run's networks and readies them for training.

The order matters: build, copy for the EMA, convert to FP8, recompute, compile, build optimisers, distribute.
None of these renames a parameter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner.errors import UserError
from runner.manifest.kinds import MAIN, ModelSpec
from runner.manifest.schema import Manifest, Network
from runner.parallel.engine import Engine, NamedTensors
from runner.parallel.world import World
from runner.train.draws import seed_torch
from runner.train.ema import Average
from runner.train.interfaces import EMA
from runner.train.optimizer import Optimizer
from runner.train.precision import Formats


def build_network(manifest: Manifest, name: str) -> nn.Module:
    """Fresh weights depend on the seed and the name alone."""
    seed_torch(torch.device("cpu"), manifest.seed, "init", name)
    return manifest.model.build() if name == MAIN else manifest.objective.build_network(name, manifest)


class Trained:
    """A network with its engine and optimiser."""

    def __init__(self, name: str, module: nn.Module, spec: Network, manifest: Manifest, world: World) -> None:
        self.module = module
        self.optimizer = Optimizer(name, module, spec)
        self.engine: Engine = manifest.parallel.build(module, world)
        self._learning = True

    def set_learning(self, learning: bool) -> None:
        if learning != self._learning:
            self._learning = learning
            for parameter in self.optimizer.parameters:
                parameter.requires_grad_(learning)


class NetworkSet:
    def __init__(self, manifest: Manifest, formats: Formats, world: World) -> None:
        specs = manifest.trained_networks()
        self.modules = {name: build_network(manifest, name).to(world.device).train() for name in specs}
        main = self.modules[MAIN]
        self.ema = Average(main, manifest.ema) if manifest.ema else None
        if formats.fp8:
            world.say(convert_to_fp8(main, manifest.model, world.device))
        if self.ema:
            self.ema.follow(main)
            self.modules[EMA] = self.ema.module
        for network in (main, *([self.ema.module] if self.ema else [])):
            _speed_up(network, manifest)
        self.trained = {name: Trained(name, self.modules[name], spec, manifest, world) for name, spec in specs.items()}

    def learn_only(self, names: Collection[str]) -> list[Trained]:
        for name, network in self.trained.items():
            network.set_learning(name in names)
        return [self.trained[name] for name in names]

    def set_training_mode(self, training: bool) -> None:
        for network in self.trained.values():
            network.module.train(training)

    def state(self) -> dict[str, NamedTensors]:
        """A checkpoint's parts. Names are `network/parameter`, and `network/parameter/moment` for an optimiser."""
        parts = {"weights": {}, "optimizer": {}, "ema": under(MAIN, self.ema.module.state_dict()) if self.ema else {}}
        for name, network in self.trained.items():
            parts["weights"] |= under(name, network.engine.state())
            parts["optimizer"] |= under(name, network.optimizer.state())
        return parts

    def load(self, part: str, tensors: NamedTensors) -> None:
        if part == "ema":
            if self.ema:
                self.ema.module.load_state_dict(of_network(MAIN, tensors))
            return
        for name, network in self.trained.items():
            (network.engine if part == "weights" else network.optimizer).load(of_network(name, tensors))


def under(network: str, tensors: NamedTensors) -> NamedTensors:
    return {f"{network}/{name}": tensor for name, tensor in tensors.items()}


def of_network(network: str, tensors: NamedTensors) -> NamedTensors:
    prefix = f"{network}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def convert_to_fp8(network: nn.Module, spec: ModelSpec, device: torch.device) -> str:
    chosen = {name for name, module in network.named_modules() if spec.converts_to_fp8(name, module)}
    if not chosen:
        raise UserError("precision.fp8 is on, but no layer of this model qualifies for FP8. Set it to false.")
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    emulate = device.type != "cuda"
    # Padding lets a product's inner size be any number of rows, where FP8 kernels want a multiple of 16.
    config = Float8LinearConfig(emulate=emulate, pad_inner_dim=not emulate)
    convert_to_float8_training(network, module_filter_fn=lambda _, name: name in chosen, config=config)
    return f"{len(chosen)} layers compute in FP8{', emulated on the CPU' if emulate else ''}."


def _speed_up(network: nn.Module, manifest: Manifest) -> None:
    blocks, share = manifest.model.repeated_blocks(network), float(manifest.train.activation_checkpointing)
    if share and not blocks:
        raise UserError("train.activation_checkpointing is on, but this model declares no blocks to recompute.")
    for number, block in enumerate(blocks):
        if math.ceil((number + 1) * share) > math.ceil(number * share):
            # partial binds this block now. A closure would look it up late, and recompute the last one.
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if manifest.train.compile:
        # A block is compiled anew for each way that it is called: trained, frozen, without gradient.
        torch._dynamo.config.recompile_limit = 64
        for block in blocks or [network]:
            # Dynamic from the start: otherwise the first step after a resume would run other kernels.
            block.compile(dynamic=True)
