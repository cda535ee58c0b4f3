"""Wraps a network's torch optimizer: parameter groups, schedule, gradient clipping, and state by parameter name.

The torch optimizer sees only plain tensors, the shards that the engine gives this rank. So any elementwise optimizer
works under any strategy.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from runner.distributed.shards import Shard, Shards
from runner.errors import UserError
from runner.hub.lora import matches
from runner.hub.weights import WeightSource, read_tensors
from runner.models.lora import require_matches
from runner.plugin import MAIN, Engine, OptimizerSpec
from runner.plugin.config.manifest import Network
from runner.train.adamw8bit import QuantizedOptimizer, quantization_key
from runner.train.step_status import StepStatus

_GLOBAL = "#global"
"""Takes the place of a parameter's name in the keys of state that belongs to the whole optimizer."""


class AdaptiveOptimizer(torch.optim.Optimizer, ABC):
    """An optimizer that estimates its own step size, and so has state that belongs to no parameter."""

    @property
    @abstractmethod
    def step_size(self) -> float:
        """The factor by which the next step multiplies the learning rates."""

    @abstractmethod
    def global_state(self) -> dict[str, Tensor]:
        """Return that state, for a checkpoint."""

    @abstractmethod
    def load_global_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `global_state` returned."""


def table_of(network: str) -> str:
    """Return the manifest key of a network's optimizer."""
    return "optimizer" if network == MAIN else f"networks.{network}.optimizer"


def group_members(network: str, names: Collection[str], spec: OptimizerSpec) -> dict[str, list[str]]:
    """Assign parameter names to the spec's groups. Those that match no group come first, under the name ""."""
    table = table_of(network)
    for group_name, group in spec.groups.items():
        require_matches(f"{table}.groups.{group_name}.match", group.match, names, "trained parameter")
    members: dict[str, list[str]] = {name: [] for name in ("", *spec.groups)}
    for name in names:
        matching = [group_name for group_name, group in spec.groups.items() if matches(name, group.match)]
        if len(matching) > 1:
            raise UserError(f"{table}.groups: {name} matches both {matching[0]} and {matching[1]}. Narrow one of them.")
        members[matching[0] if matching else ""].append(name)
    return {group_name: names for group_name, names in members.items() if names}


class Optimizer:
    """Updates this rank's shards of one network's master weights."""

    def __init__(self, network: str, spec: Network, engine: Engine, names: dict[str, str]) -> None:
        """`names` maps each trained parameter's name in the engine to its name in checkpoints and patterns."""
        self._network, self._spec, self._engine = network, spec, engine
        local = {path: shard for path, shard in engine.masters().items() if shard.values.numel()}
        self._by_path = {path: shard.values for path, shard in local.items()}
        self._shards = {names[path]: shard for path, shard in local.items()}

        def setting(group_name: str, key: str) -> float:
            override = getattr(spec.optimizer.groups.get(group_name), key, None)
            return getattr(spec.optimizer, key) if override is None else override

        members = group_members(network, names.values(), spec.optimizer)
        self._base_lrs = {group_name: setting(group_name, "lr") for group_name in members}
        fallback = set(spec.optimizer.fallback_parameters(table_of(network), engine.network, names))
        regular = self._shards.keys() - fallback
        groups = [
            {"name": name, "params": params, "lr": setting(name, "lr"), "weight_decay": setting(name, "weight_decay")}
            | marks
            for name, parameter_names in members.items()
            for keys, marks in ((regular, {}), (self._shards.keys() & fallback, {"fallback": True}))
            if (params := [(key, self._shards[key].values) for key in parameter_names if key in keys])
        ]
        self._torch = spec.optimizer.build(groups) if groups else None
        self._gradients: list[Tensor] = []
        self.last_step_size = 1.0
        """The factor by which an `AdaptiveOptimizer` multiplied the learning rates in the last step."""

    def rates(self, steps_done: int, total_steps: int) -> dict[str, float]:
        """Return each group's learning rate for the step that follows `steps_done` completed ones."""
        factor = self._spec.schedule.factor(steps_done, total_steps)
        return {name: lr * factor for name, lr in self._base_lrs.items()}

    def scheduled_weight_decay(self, steps_done: int, total_steps: int) -> float | None:
        return self._spec.optimizer.scheduled_decay(steps_done, total_steps)

    def collect_gradients(self) -> Tensor:
        """Attach the engine's gradients to the master weights, and return the global gradient norm.

        The norm still includes the loss scale, and is the same on every rank.
        """
        for path, gradient in self._engine.gradients().items():
            if (values := self._by_path.get(path)) is not None:
                fits = gradient.shape == values.shape
                values.grad = gradient if fits else gradient.reshape(-1)[: values.numel()].view_as(values)
                self._gradients.append(values.grad)
        device = self._engine.world.device
        norms = torch._foreach_norm(self._gradients) if self._gradients else [torch.zeros((), device=device)]
        square = torch.stack(norms).square().sum().to(device, non_blocking=True)
        if self._engine.shard_group:
            dist.all_reduce(square, group=self._engine.shard_group)
        return square.sqrt()

    def step(self, steps_done: int, total_steps: int, step_status: StepStatus) -> None:
        """Unscale and clip the gradients, update the weights unless the step is skipped, and clear the gradients."""
        if isinstance(self._torch, AdaptiveOptimizer):
            self.last_step_size = self._torch.step_size
        if self._torch and self._gradients:
            learning_rates, clip_norm = self.rates(steps_done, total_steps), self._spec.optimizer.clip_norm
            decay, group_specs = self.scheduled_weight_decay(steps_done, total_steps), self._spec.optimizer.groups
            for group in self._torch.param_groups:
                group["lr"] = learning_rates[group["name"]]
                if decay is not None and getattr(group_specs.get(group["name"]), "weight_decay", None) is None:
                    group["weight_decay"] = decay
            status = step_status.on_device_of(self._gradients[0])
            scale, norm = status.loss_scale, status.gradient_norms[self._network]
            divisor = scale if clip_norm is None else scale * ((norm + 1e-6) / clip_norm).clamp(min=1)
            if getattr(self._torch, "_step_supports_amp_scaling", False):
                # This is GradScaler's protocol for fused optimizers. The kernel divides and skips by itself, which
                # saves a pass over the gradients and a host sync.
                vars(self._torch).update(grad_scale=divisor, found_inf=status.skip)
                self._torch.step()
            elif not step_status.on_host.skip:
                torch._foreach_div_(self._gradients, divisor)
                self._torch.step()
        self._gradients.clear()
        for values in self._by_path.values():
            values.grad = None
        self._engine.finish_step()

    def state(self) -> Shards:
        """Return this rank's shards of the optimizer state.

        State that is not elementwise, such as a step count, comes from the rank that holds the start of the parameter.
        """
        shards: Shards = {}
        for name, shard in self._shards.items():
            for key, entry in self._entries(shard).items():
                if shard.start == 0 or entry.shape == shard.shape:
                    shards[f"{self._network}/{name}/{key}"] = entry
        if isinstance(self._torch, AdaptiveOptimizer):
            shards |= {f"{self._network}/{_GLOBAL}/{k}": Shard.whole(v) for k, v in self._torch.global_state().items()}
        return shards

    def load(self, source: WeightSource) -> None:
        """Load the optimizer's state.

        Learning rates and groups come from the manifest, so a resume can change them.
        """
        if self._torch is None:
            return
        self._torch.state.clear()
        stored: dict[str, dict[str, Tensor]] = {}
        for path, meta in source.meta_tensors.items():
            owner, _, key = path.rpartition("/")
            stored.setdefault(owner, {})[key] = meta
        targets: Shards = {}
        for name, shard in self._shards.items():
            if meta_tensors := stored.get(f"{self._network}/{name}"):
                self._torch.state[shard.values] = self._empty_state(shard, meta_tensors)
                targets |= {f"{self._network}/{name}/{key}": entry for key, entry in self._entries(shard).items()}
        source.fill(targets)
        if isinstance(self._torch, AdaptiveOptimizer) and (keys := stored.get(owner := f"{self._network}/{_GLOBAL}")):
            state = read_tensors(source, {f"{owner}/{key}": meta for key, meta in keys.items()})
            self._torch.load_global_state({path.rpartition("/")[2]: value for path, value in state.items()})

    def _entries(self, shard: Shard) -> Shards:
        """Return a parameter's state as shards.

        Keys with "#" describe another entry, and are not entries themselves.
        """
        assert self._torch
        state, entries = self._torch.state.get(shard.values, {}), {}
        for key, value in state.items():
            if value is not None and "#" not in key:
                tensor = torch.as_tensor(value)
                entry = shard.like(tensor) if tensor.shape == shard.values.shape else Shard.whole(tensor)
                entries[key] = replace(entry, quantization=state.get(quantization_key(key)))
        return entries

    def _empty_state(self, shard: Shard, meta_tensors: dict[str, Tensor]) -> dict[str, object]:
        """Allocate a parameter's state in the stored shapes, on the devices where the torch optimizer expects it."""
        assert self._torch
        if isinstance(self._torch, QuantizedOptimizer):
            return self._torch.initial_state(shard.values)
        fused = self._torch.defaults.get("fused")
        return {
            key: torch.empty(
                shard.values.shape if meta.shape == shard.shape else meta.shape,
                dtype=meta.dtype,
                device="cpu" if key == "step" and not fused else shard.values.device,
            )
            for key, meta in meta_tensors.items()
        }
