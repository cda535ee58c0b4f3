"""Sums a step's loss terms and metrics over micro-batches and ranks, and names them for the log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from runner.distributed.world import World
from runner.plugin import LossTerm, LossTerms, Metric


@dataclass
class Totals:
    """Means over the global batch, or one rank's contribution to them. They stay on the device until `to_metrics`."""

    losses: dict[str, Tensor] = field(default_factory=dict)
    """Each phase's weighted total under `phase`, and its terms under `phase/term`."""
    metrics: dict[str, Metric] = field(default_factory=dict)
    """Keyed by `phase/name`."""

    def add(self, phase: str, terms: LossTerms, factors: Mapping[str, float]) -> Tensor:
        """Add one micro-batch's terms, and return its contribution to the phase's weighted loss.

        `factors` turn each term's sum into its contribution to the mean over the global batch.
        """
        weighted, means = [], {}
        for name, term in terms.items():
            mean = term.sum.float() * factors[name]
            if isinstance(term, LossTerm):
                weighted.append(term.weight * mean)
                means[f"{phase}/{name}"] = mean
            else:
                previous = self.metrics[key].sum if (key := f"{phase}/{name}") in self.metrics else 0
                self.metrics[key] = term._replace(sum=previous + mean.detach())
        total = torch.stack(weighted).sum()
        for key, value in {phase: total, **means}.items():
            self.losses[key] = self.losses.get(key, 0) + value.detach()
        return total

    def all_reduce(self, world: World) -> Totals:
        """Return the sums over all ranks, using a single all-reduce."""
        local = [*self.losses.values(), *(metric.sum for metric in self.metrics.values())]
        joined = world.sum_on_device(torch.cat([tensor.flatten() for tensor in local]))
        sums = (
            part.view_as(tensor) for part, tensor in zip(joined.split([t.numel() for t in local]), local, strict=True)
        )
        losses = {key: next(sums) for key in self.losses}
        return Totals(losses, {name: metric._replace(sum=next(sums)) for name, metric in self.metrics.items()})

    def to_metrics(self) -> dict[str, float]:
        """Return the values under their logged names. This causes a host sync.

        `loss` is the first phase's total, `loss/PHASE` a later phase's total, and `loss/TERM` a term. A term or metric
        whose name an earlier phase has used includes its phase: `loss/PHASE/TERM` or `PHASE/METRIC`.
        """
        names = ["loss"]
        for key in [*self.losses][1:]:
            names.append(short if (short := f"loss/{key.rpartition('/')[2]}") not in names else f"loss/{key}")
        for key in self.metrics:
            names.append(short if (short := key.partition("/")[2]) not in names else key)
        values = (summary(mean) if summary else mean for mean, summary in self.metrics.values())
        return dict(zip(names, torch.stack([*self.losses.values(), *values]).tolist(), strict=True))
