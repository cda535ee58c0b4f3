"""A network's optimiser: parameter groups, schedule, clipping, and its state by parameter name."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import UserError, suggest
from runner.manifest.kinds import MAIN, OptimizerSpec
from runner.manifest.schema import Network
from runner.parallel.engine import NamedTensors


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def parameter_groups(network_name: str, network: nn.Module, spec: OptimizerSpec) -> list[dict[str, Any]]:
    """torch's groups, with names. The parameters that no group claims come first, under the name ""."""
    table = "optimizer" if network_name == MAIN else f"networks.{network_name}.optimizer"
    parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    for group_name, group in spec.groups.items():
        for pattern in group.match:
            if not any(fnmatchcase(name, pattern) for name in parameters):
                hint = suggest(pattern, {f"{name.partition('.')[0]}.*" for name in parameters}, "These would")
                raise UserError(f'{table}.groups.{group_name}.match: "{pattern}" matches no parameter. {hint}')

    members: dict[str, list[str]] = {name: [] for name in ("", *spec.groups)}
    for name in parameters:
        claims = [group_name for group_name, group in spec.groups.items() if matches(name, group.match)]
        if len(claims) > 1:
            raise UserError(f"{table}.groups: {name} matches both {claims[0]} and {claims[1]}. Narrow one of them.")
        members[claims[0] if claims else ""].append(name)

    def setting(group_name: str, key: str) -> float:
        own = getattr(spec.groups.get(group_name), key, None)
        return getattr(spec, key) if own is None else own

    return [
        {
            "name": group_name,
            "params": [(name, parameters[name]) for name in names],
            "lr": setting(group_name, "lr"),
            "weight_decay": setting(group_name, "weight_decay"),
        }
        for group_name, names in members.items()
        if names
    ]


class Optimizer:
    def __init__(self, name: str, network: nn.Module, spec: Network) -> None:
        groups = parameter_groups(name, network, spec.optimizer)
        self._names = [name for group in groups for name, _ in group["params"]]
        self.parameters: list[nn.Parameter] = [parameter for group in groups for _, parameter in group["params"]]
        self._base_rates = {group["name"]: group["lr"] for group in groups}
        self._spec = spec
        self._torch = spec.optimizer.build(groups)

    def rates(self, done: int, total: int) -> dict[str, float]:
        """By group, for the step that follows `done` of `total`."""
        factor = self._spec.schedule.factor(done, total)
        return {name: rate * factor for name, rate in self._base_rates.items()}

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def step(self, done: int, total: int, *, norm: Tensor, scale: Tensor, skip: Tensor) -> None:
        """The gradients are `scale` times too large; `norm` is that of the true ones."""
        for group, rate in zip(self._torch.param_groups, self.rates(done, total).values(), strict=True):
            group["lr"] = rate
        clip_norm = self._spec.optimizer.clip_norm
        divisor = scale if clip_norm is None else scale * ((norm + 1e-6) / clip_norm).clamp(min=1)
        if getattr(self._torch, "_step_supports_amp_scaling", False):
            # A fused kernel divides and skips by itself: no further pass over the gradients, and no wait.
            vars(self._torch).update(grad_scale=divisor, found_inf=skip)
            self._torch.step()
        elif not skip:
            torch._foreach_div_(self.gradients(), divisor)
            self._torch.step()
        self.discard_gradients()

    def discard_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state(self) -> NamedTensors:
        by_number = self._torch.state_dict()["state"]
        return {
            f"{self._names[number]}/{key}": torch.as_tensor(value)
            for number, entries in by_number.items()
            for key, value in entries.items()
            if value is not None
        }

    def load(self, state: NamedTensors) -> None:
        """Rates and groups come from the manifest, so a checkpoint does not bind them."""
        numbers = {name: number for number, name in enumerate(self._names)}
        by_number: dict[int, dict[str, Tensor]] = {}
        for path, tensor in state.items():
            name, _, key = path.rpartition("/")
            by_number.setdefault(numbers[name], {})[key] = tensor.clone()
        self._torch.load_state_dict({"state": by_number, "param_groups": self._torch.state_dict()["param_groups"]})
