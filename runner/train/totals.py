"""Adds up a step's terms and measures, and names them for the log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from runner.distributed.world import World
from runner.plugin import LossTerm, LossTerms, Metric


@dataclass
class Totals:
    """Means over the whole step, or one rank's part of them. They stay on the device until they are `named`."""

    losses: dict[str, Tensor] = field(default_factory=dict)
    """Each phase's weighted total, by `phase`, and its terms, by `phase/term`."""
    metrics: dict[str, Metric] = field(default_factory=dict)
    """By `phase/name`."""

    def add(self, phase: str, terms: LossTerms, shares: Mapping[str, float]) -> Tensor:
        """Gives this slot's part of the phase's total."""
        weighted, means = [], {}
        for name, term in terms.items():
            mean = term.sum.float() * shares[name]
            if isinstance(term, LossTerm):
                weighted.append(term.weight * mean)
                means[f"{phase}/{name}"] = mean
            else:
                earlier = self.metrics[key].sum if (key := f"{phase}/{name}") in self.metrics else 0
                self.metrics[key] = term._replace(sum=earlier + mean.detach())
        total = torch.stack(weighted).sum()
        for key, value in {phase: total, **means}.items():
            self.losses[key] = self.losses.get(key, 0) + value.detach()
        return total

    def over_ranks(self, world: World) -> Totals:
        own = [*self.losses.values(), *(measure.sum for measure in self.metrics.values())]
        joined = world.sum_on_device(torch.cat([tensor.flatten() for tensor in own]))
        sums = (part.view_as(tensor) for part, tensor in zip(joined.split([t.numel() for t in own]), own, strict=True))
        losses = {key: next(sums) for key in self.losses}
        return Totals(losses, {name: measure._replace(sum=next(sums)) for name, measure in self.metrics.items()})

    def named(self) -> dict[str, float]:
        """`loss` is the first phase's total and `loss/TERM` a term. Later phases' totals are `loss/PHASE`.

        A term or measure whose name an earlier phase has taken keeps its phase: `loss/PHASE/TERM`, `PHASE/MEASURE`.
        """
        names = ["loss"]
        for key in [*self.losses][1:]:
            names.append(short if (short := f"loss/{key.rpartition('/')[2]}") not in names else f"loss/{key}")
        for key in self.metrics:
            names.append(short if (short := key.partition("/")[2]) not in names else key)
        measured = (summary(mean) if summary else mean for mean, summary in self.metrics.values())
        return dict(zip(names, torch.stack([*self.losses.values(), *measured]).tolist(), strict=True))
