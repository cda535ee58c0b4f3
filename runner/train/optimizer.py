"""A network's optimiser: parameter groups, schedule, clipping, and its state by parameter name.

It steps plain tensors, the pieces that the engine gives this rank. So any optimiser works under any strategy.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from runner.distributed.shards import Shard, Shards
from runner.errors import UserError
from runner.hub.lora import matches
from runner.hub.weights import WeightSource
from runner.models.lora import require_matches
from runner.plugin import MAIN, Engine, OptimizerSpec
from runner.plugin.config.manifest import Network
from runner.train.adamw import AdamW
from runner.train.step_status import StepStatus


def group_members(network: str, names: Collection[str], spec: OptimizerSpec) -> dict[str, list[str]]:
    """The parameters that no group claims come first, under the name ""."""
    table = "optimizer" if network == MAIN else f"networks.{network}.optimizer"
    for group_name, group in spec.groups.items():
        require_matches(f"{table}.groups.{group_name}.match", group.match, names, "trained parameter")
    members: dict[str, list[str]] = {name: [] for name in ("", *spec.groups)}
    for name in names:
        claims = [group_name for group_name, group in spec.groups.items() if matches(name, group.match)]
        if len(claims) > 1:
            raise UserError(f"{table}.groups: {name} matches both {claims[0]} and {claims[1]}. Narrow one of them.")
        members[claims[0] if claims else ""].append(name)
    return {group_name: names for group_name, names in members.items() if names}


class Optimizer:
    def __init__(self, network: str, spec: Network, engine: Engine, names: dict[str, str]) -> None:
        """`names` has the stored name of each trained parameter, by its name in the engine."""
        self._network, self._spec, self._engine = network, spec, engine
        held = {path: shard for path, shard in engine.masters().items() if shard.values.numel()}
        self._by_path = {path: shard.values for path, shard in held.items()}
        self._shards = {names[path]: shard for path, shard in held.items()}

        def setting(group_name: str, key: str) -> float:
            own = getattr(spec.optimizer.groups.get(group_name), key, None)
            return getattr(spec.optimizer, key) if own is None else own

        members = group_members(network, names.values(), spec.optimizer)
        self._base_rates = {group_name: setting(group_name, "lr") for group_name in members}
        groups = [
            {"name": name, "params": own, "lr": setting(name, "lr"), "weight_decay": setting(name, "weight_decay")}
            for name, everyone in members.items()
            if (own := [(member, self._shards[member].values) for member in everyone if member in self._shards])
        ]
        self._torch = spec.optimizer.build(groups) if groups else None
        self._gradients: list[Tensor] = []

    def rates(self, done: int, total: int) -> dict[str, float]:
        """By group, for the step that follows `done` of `total`."""
        factor = self._spec.schedule.factor(done, total)
        return {name: rate * factor for name, rate in self._base_rates.items()}

    def scheduled_decay(self, done: int, total: int) -> float | None:
        return self._spec.optimizer.scheduled_decay(done, total)

    def collect_gradients(self) -> Tensor:
        """Gives the norm of the whole gradient, which is the same on every rank."""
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

    def step(self, done: int, total: int, verdict: StepStatus) -> None:
        if self._torch and self._gradients:
            rates, clip_norm = self.rates(done, total), self._spec.optimizer.clip_norm
            decay, stated = self.scheduled_decay(done, total), self._spec.optimizer.groups
            for group in self._torch.param_groups:
                group["lr"] = rates[group["name"]]
                if decay is not None and getattr(stated.get(group["name"]), "weight_decay", None) is None:
                    group["weight_decay"] = decay
            own = verdict.beside(self._gradients[0])
            scale, norm = own.loss_scale, own.gradient_norms[self._network]
            divisor = scale if clip_norm is None else scale * ((norm + 1e-6) / clip_norm).clamp(min=1)
            if getattr(self._torch, "_step_supports_amp_scaling", False):
                # A fused kernel divides and skips by itself: no further pass over the gradients, and no wait.
                vars(self._torch).update(grad_scale=divisor, found_inf=own.skip)
                self._torch.step()
            elif not verdict.on_host.skip:
                torch._foreach_div_(self._gradients, divisor)
                self._torch.step()
        self._gradients.clear()
        for values in self._by_path.values():
            values.grad = None
        self._engine.finish_step()

    def state(self) -> Shards:
        """What is not kept for each value, such as a count of steps, comes from the rank with the tensor's start."""
        found: Shards = {}
        for name, shard in self._shards.items():
            for key, entry in self._entries(shard).items():
                if shard.start == 0 or entry.shape == shard.shape:
                    found[f"{self._network}/{name}/{key}"] = entry
        return found

    def load(self, source: WeightSource) -> None:
        """Rates and groups come from the manifest, so a checkpoint does not bind them."""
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
                self._torch.state[shard.values] = self._blank_state(shard, meta_tensors)
                targets |= {f"{self._network}/{name}/{key}": entry for key, entry in self._entries(shard).items()}
        source.fill(targets)

    def _entries(self, shard: Shard) -> Shards:
        assert self._torch
        state, entries = self._torch.state.get(shard.values, {}), {}
        for key, value in state.items():
            if value is not None and "#" not in key:
                tensor = torch.as_tensor(value)
                entry = shard.like(tensor) if tensor.shape == shard.values.shape else Shard.whole(tensor)
                entries[key] = replace(entry, quantization=state.get(f"{key}#coding"))
        return entries

    def _blank_state(self, shard: Shard, meta_tensors: dict[str, Tensor]) -> dict[str, object]:
        assert self._torch
        if isinstance(self._torch, AdamW):
            return self._torch.first_state(shard.values)
        fused = self._torch.defaults.get("fused")
        return {
            key: torch.empty(
                shard.values.shape if meta.shape == shard.shape else meta.shape,
                dtype=meta.dtype,
                device="cpu" if key == "step" and not fused else shard.values.device,
            )
            for key, meta in meta_tensors.items()
        }
