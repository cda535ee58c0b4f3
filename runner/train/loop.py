"""The one training loop. It knows no recipe."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from runner.parallel.world import World
from runner.processes import StopFlag
from runner.train.draws import Draws
from runner.train.interfaces import Objective
from runner.train.loader import Loader, Work, counts_of
from runner.train.networks import NetworkSet
from runner.train.precision import Formats, Guard


class StepResult(NamedTuple):
    """Still on the device: reading it makes the host wait."""

    losses: dict[str, Tensor]
    """Each term's mean over the whole step, by `phase/term`, and each phase's weighted total, by `phase`."""
    gradient_norms: dict[str, Tensor]


class Periodic(Protocol):
    def wants_save(self) -> bool:
        """By this rank's clock. All ranks save if any of them wants to."""

    def after_step(self, done: int, result: StepResult, *, save: bool) -> None: ...


@dataclass
class Loop:
    seed: int
    objective: Objective[Any]
    networks: NetworkSet
    loader: Loader
    formats: Formats
    guard: Guard
    world: World
    done: int = 0
    """Finished optimiser steps."""

    def run(self, periodic: Periodic, stop: StopFlag) -> None:
        """Train to the last step, or until any rank is told to stop."""
        for work in self.loader.from_step(self.done):
            own = counts_of(work)
            stops, saves, *counts = self.world.sum_on_host([stop.requested, periodic.wants_save(), *own.values()])
            if stops:
                return
            result = self.update(self.accumulate(work, dict(zip(own, counts, strict=True))))
            self.done += 1
            periodic.after_step(self.done, result, save=saves > 0)

    def accumulate(self, work: list[Work], counts: dict[str, float]) -> dict[str, Tensor]:
        """Forward and backward over this rank's slots. Gives this rank's part of each loss."""
        losses: dict[str, Tensor] = {}
        last_phase = {name: phase for phase, names in self.objective.phases.items() for name in names}
        for item in work:
            inputs, draws = item.inputs_on(self.world.device), Draws(self.seed, item.slot)
            carry: dict[str, Tensor] = {}
            for phase, names in self.objective.phases.items():
                learning = self.networks.learn_only(names)
                draws.seed_dropout(phase, self.world.device)
                with ExitStack() as engines:
                    for name, network in zip(names, learning, strict=True):
                        engines.enter_context(network.engine.slot(last=item is work[-1] and last_phase[name] == phase))
                    with self.formats.autocast():
                        terms = self.objective.loss(phase, self.networks.modules, inputs, carry)
                    means = {name: t.sum.float() * (item.weight / (counts[name] or 1)) for name, t in terms.items()}
                    total = torch.stack([terms[name].weight * mean for name, mean in means.items()]).sum()
                    # Engines average over the ranks, and the counts already cover them all.
                    loss = total * (self.guard.scale * self.world.size)
                    for network in learning:
                        loss = network.engine.before_backward(loss)
                    loss.backward()
                for key, value in {phase: total, **{f"{phase}/{name}": mean for name, mean in means.items()}}.items():
                    losses[key] = losses.get(key, 0) + value.detach()
        return losses

    def update(self, own_losses: dict[str, Tensor]) -> StepResult:
        """Step every optimiser and the EMA, or, if anything is not finite, none of them."""
        losses = self.world.sum_on_device(torch.stack(list(own_losses.values())))
        scale, trained = self.guard.scale, self.networks.trained
        norms = {name: n.engine.gradient_norm(n.optimizer.gradients()) / scale for name, n in trained.items()}
        skip = self.guard.judge(losses, torch.stack(list(norms.values())))
        for name, network in trained.items():
            network.optimizer.step(self.done, self.loader.steps, norm=norms[name], scale=scale, skip=skip)
        if self.networks.ema:
            self.networks.ema.update(self.done, skip)
        return StepResult(dict(zip(own_losses, losses, strict=True)), norms)
