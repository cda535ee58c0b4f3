"""AdamW on torch's fused kernel.

torch's own class imports the compiler, which takes seconds, and sorts its tensors anew at every step.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor


class AdamW(torch.optim.Optimizer):
    _step_supports_amp_scaling = True
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        own = [entry[1] if isinstance(entry, tuple) else entry for entry in param_group["params"]]
        # The counts of steps lie together, so that one operation advances them all.
        self.param_groups.append({**self.defaults, **param_group, "params": own, "steps": own[0].new_zeros(len(own))})

    def first_state(self, values: Tensor) -> dict[str, Any]:
        moments = {key: torch.zeros_like(values) for key in ("exp_avg", "exp_avg_sq")}
        return {"step": self._counts[values].zero_(), **moments}

    @cached_property
    def _counts(self) -> dict[Tensor, Tensor]:
        return {p: n for group in self.param_groups for p, n in zip(group["params"], group["steps"], strict=True)}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if not (active := [values for values in group["params"] if values.grad is not None]):
                continue
            states = [self._state_of(values) for values in active]
            counts = [group["steps"]] if len(active) == len(group["params"]) else [state["step"] for state in states]
            torch._foreach_add_(counts, 1)
            self._update(group, active, states)
            if self.found_inf is not None:
                torch._foreach_sub_(counts, [self.found_inf] * len(counts))

    def _update(self, group: dict[str, Any], active: list[Tensor], states: list[dict[str, Any]]) -> None:
        first, second, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        gradients: list[Any] = [values.grad for values in active]
        torch._fused_adamw_(
            *(active, gradients, first, second, [], steps),
            **{key: group[key] for key in ("lr", "eps", "weight_decay")},
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            amsgrad=False,
            maximize=False,
            grad_scale=self.grad_scale,
            found_inf=self.found_inf,
        )

    def _state_of(self, values: Tensor) -> dict[str, Any]:
        return self.state.get(values) or self.state.setdefault(values, self.first_state(values))
