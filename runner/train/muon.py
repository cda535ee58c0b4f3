"""torch's Muon for the weight matrices, and AdamW for all other parameters, as one optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import UserError
from runner.hub.lora import matches
from runner.models.lora import require_matches


def adamw_parameters(table: str, network: nn.Module, names: Mapping[str, str], patterns: list[str]) -> set[str]:
    """Return the names of the trained parameters that are embeddings, are no matrices, or match a pattern."""
    require_matches(f"{table}.adamw", patterns, names.values(), "trained parameter")
    embeddings = {module.weight for module in network.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    found = {
        names[path]
        for path, parameter in network.named_parameters()
        if path in names and (parameter in embeddings or not _is_matrix(parameter) or matches(names[path], patterns))
    }
    if len(found) == len(names):
        raise UserError(f'{table}.type is "muon", but no trained parameter is left to it as a matrix. Use "adamw".')
    return found


def _is_matrix(parameter: Tensor) -> bool:
    """Whether it has several rows and columns, when flattened after the first axis as a convolution's kernel is."""
    return parameter.ndim > 1 and 1 < len(parameter) < parameter.numel()


class MuonWithAdamW(torch.optim.Optimizer):
    """Steps the groups that are marked `fallback` with AdamW, and the others with Muon.

    Muon's update is scaled to the size of AdamW's, so that both use the same learning rate and weight decay.
    """

    def __init__(self, groups: list[dict[str, Any]], muon: dict[str, Any], adamw: dict[str, Any]) -> None:
        # `fused` tells a checkpoint's loader that AdamW's step counts belong on the device.
        super().__init__(groups, {"fused": True, "fallback": False})
        self._optimizers = [
            torch.optim.AdamW(group["params"], fused=True, **adamw)
            if group["fallback"]
            else torch.optim.Muon([p.view(len(p), -1) for p in group["params"]], adjust_lr_fn="match_rms_adamw", **muon)
            for group in self.param_groups
        ]

    def step(self, closure: Any = None) -> Any:
        for group, optimizer in zip(self.param_groups, self._optimizers, strict=True):
            (inner,) = optimizer.param_groups
            inner.update(lr=group["lr"], weight_decay=group["weight_decay"])
            for parameter, view in zip(group["params"], inner["params"], strict=True):
                if parameter.grad is not None:
                    view.grad, optimizer.state[view] = parameter.grad.reshape(view.shape), self.state[parameter]
            optimizer.step()
            if not group["fallback"]:
                optimizer.zero_grad()
