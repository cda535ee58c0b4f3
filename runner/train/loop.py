"""The one training loop. It knows no recipe."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from runner.activity import Activity
from runner.distributed.world import World
from runner.plugin import TOKENS, Draws, Objective
from runner.processes import StopFlag
from runner.train.kernels import training_attention
from runner.train.loader import LoadedMicroBatch, Loader, counts_of
from runner.train.meter import Meter
from runner.train.model_set import ModelSet
from runner.train.precision import LossScaler, PrecisionPolicy
from runner.train.step_status import StepStatus
from runner.train.totals import Totals


class StepResult(NamedTuple):
    """Still on the device: reading it makes the host wait."""

    totals: Totals
    gradient_norms: dict[str, Tensor]
    skip: Tensor


class Periodic(Protocol):
    def wants_save(self) -> bool:
        """By this rank's clock. All ranks save if any of them wants to."""

    def after_step(self, done: int, result: StepResult, *, save: bool) -> None: ...


@dataclass
class Loop:
    seed: int
    objective: Objective[Any]
    networks: ModelSet
    loader: Loader
    formats: PrecisionPolicy
    loss_scaler: LossScaler
    world: World
    meter: Meter
    done: int = 0
    """Finished optimiser steps."""

    def run(self, periodic: Periodic, stop: StopFlag) -> None:
        """Train to the last step, or until any rank is told to stop."""
        self.world.activity.begin(Activity.LOADING, self.done + 1)
        batches, shared = self.meter.timing(self.loader.from_step(self.done)), list[float]()
        while True:
            with self.world.announcing_failure(len(shared) or None):
                if (work := next(batches, None)) is None:
                    return
            self.world.activity.begin(Activity.WAITING)
            own = counts_of(work)
            shared = [stop.requested, periodic.wants_save(), *own.values()]
            stops, saves, *counts = self.world.sum_unless_failed(shared)
            if stops:
                return
            everyones = dict(zip(own, counts, strict=True))
            result = self.update(self.accumulate(work, everyones))
            self.meter.count(self.loader.manifest.train.global_batch, everyones.get(TOKENS, 0))
            self.done += 1
            periodic.after_step(self.done, result, save=saves > 0)
            self.world.activity.begin(Activity.LOADING, self.done + 1)

    def accumulate(self, work: list[LoadedMicroBatch], counts: dict[str, float]) -> Totals:
        """Forward and backward over this rank's slots. Gives this rank's part of each loss."""
        totals, attention = Totals(), self.loader.manifest.train.attention
        last_phase = {name: phase for phase, names in self.objective.phases.items() for name in names}
        for item in work:
            inputs, draws = item.inputs_on(self.world.device), Draws(self.seed, item.micro_batch)
            shares = {term: item.weight / (count or 1) for term, count in counts.items()}
            carry: dict[str, Tensor] = {}
            for phase, names in self.objective.phases.items():
                self.networks.learn_only(names)
                draws.seed_dropout(phase, self.world.device)
                last = [name for name in names if item is work[-1] and last_phase[name] == phase]
                with self.networks.calling(self.objective.calls(phase)) as run, training_attention(attention):
                    self.world.activity.begin(Activity.FORWARD)
                    loss = run(partial(self.loss, phase, inputs, carry, shares, totals), names, last)
                    self.world.activity.begin(Activity.BACKWARD)
                    loss.backward()
        return totals

    def loss(
        self, phase: str, inputs: Any, carry: dict[str, Tensor], shares: dict[str, float], totals: Totals
    ) -> Tensor:
        """What the backward starts from. Adds what is logged to `totals`."""
        with self.formats.autocast():
            terms = self.objective.loss(phase, self.networks.modules, inputs, carry)
        # Engines average over the ranks, and the counts already cover them all.
        return totals.add(phase, terms, shares) * (self.loss_scaler.scale * self.world.size)

    def update(self, own: Totals) -> StepResult:
        """Step every optimiser and the EMA, or, if anything is not finite, none of them."""
        self.world.activity.begin(Activity.UPDATING)
        totals = own.over_ranks(self.world)
        scale, trained = self.loss_scaler.scale, self.networks.trained
        norms = {name: network.optimizer.collect_gradients() / scale for name, network in trained.items()}
        skip = self.loss_scaler.judge(torch.stack(list(totals.losses.values())), torch.stack(list(norms.values())))
        verdict = StepStatus(skip, scale, norms)
        for network in trained.values():
            network.optimizer.step(self.done, self.loader.steps, verdict)
        if self.networks.ema:
            self.networks.ema.update(self.done, verdict)
        return StepResult(totals, norms, skip)
