"""prodigyopt's Prodigy, with its estimate of the step size exposed for checkpoints and metrics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import prodigyopt  # type: ignore[import-untyped]
import torch
from torch import Tensor

from runner.train.optimizer import AdaptiveOptimizer

_ESTIMATE = ("d", "d_max", "d_numerator", "k")
"""What the library carries from step to step in its parameter groups. All groups have the same values."""


class Prodigy(prodigyopt.Prodigy, AdaptiveOptimizer):  # type: ignore[misc]
    """A group whose learning rate is 0 does not change, as under AdamW."""

    @property
    def step_size(self) -> float:
        return self.param_groups[0]["d"]

    def global_state(self) -> dict[str, Tensor]:
        return {key: torch.tensor(self.param_groups[0][key], dtype=torch.float64) for key in _ESTIMATE}

    def load_global_state(self, state: Mapping[str, Tensor]) -> None:
        for group in self.param_groups:
            group.update({key: state[key].item() for key in _ESTIMATE}, k=int(state["k"]))

    def step(self, closure: Any = None) -> Any:
        # The library would apply weight decay and momentum to such a group, at the others' learning rate.
        for group in self.param_groups:
            for parameter in () if group["lr"] else group["params"]:
                parameter.grad = None
        return super().step(closure)
