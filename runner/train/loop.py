"""The training loop that every recipe and every parallel strategy uses."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from runner.activity import Activity
from runner.distributed.world import World
from runner.models.precision import PrecisionPolicy
from runner.plugin import TOKENS, Draws, Objective
from runner.processes import StopFlag
from runner.train.kernels import training_attention
from runner.train.loader import LoadedMicroBatch, Loader, local_counts
from runner.train.meter import Meter
from runner.train.model_set import ModelSet
from runner.train.precision import LossScaler
from runner.train.step_status import StepStatus
from runner.train.totals import Totals


class StepResult(NamedTuple):
    """The outcome of one step. Its tensors are still on the device, so reading them causes a host sync."""

    totals: Totals
    gradient_norms: dict[str, Tensor]
    skip: Tensor


class StepCallbacks(Protocol):
    """What the loop calls between steps."""

    def wants_save(self) -> bool:
        """Return whether a checkpoint is due by this rank's clock. All ranks save if any of them wants to."""

    def after_step(self, step: int, result: StepResult, *, save: bool) -> None: ...


@dataclass(kw_only=True)
class Loop:
    """Trains on one rank. Each step accumulates gradients over micro-batches, and then updates the weights."""

    seed: int
    objective: Objective[Any]
    networks: ModelSet
    loader: Loader
    precision: PrecisionPolicy
    loss_scaler: LossScaler
    world: World
    meter: Meter
    steps_done: int = 0

    def run(self, callbacks: StepCallbacks, stop: StopFlag) -> None:
        """Train to the last step, or until any rank is told to stop."""
        self.world.activity.begin(Activity.LOADING, self.steps_done + 1)
        batches = self.meter.timing(self.loader.from_step(self.steps_done))
        to_reduce: list[float] = []
        while True:
            # A rank whose loading fails still joins the all-reduce below, so that the other ranks can save.
            with self.world.announcing_failure(len(to_reduce) or None):
                if (micro_batches := next(batches, None)) is None:
                    return

            # One CPU all-reduce sums the stop flag, the save flag and the loss denominators.
            self.world.activity.begin(Activity.WAITING)
            local = local_counts(micro_batches)
            to_reduce = [stop.requested, callbacks.wants_save(), *local.values()]
            stop_requests, save_requests, *sums = self.world.sum_unless_failed(to_reduce)
            if stop_requests:
                return
            counts = dict(zip(local, sums, strict=True))

            result = self.update(self.accumulate(micro_batches, counts))
            self.meter.count(self.loader.manifest.train.global_batch, counts.get(TOKENS, 0))
            self.steps_done += 1
            callbacks.after_step(self.steps_done, result, save=save_requests > 0)
            self.world.activity.begin(Activity.LOADING, self.steps_done + 1)

    def accumulate(self, micro_batches: list[LoadedMicroBatch], counts: dict[str, float]) -> Totals:
        """Run forward and backward over this rank's micro-batches, and return its contribution to each loss.

        `counts` holds each loss term's denominator over the whole global batch.
        """
        totals, attention = Totals(), self.loader.manifest.train.attention
        last_phase = {name: phase for phase, names in self.objective.phases.items() for name in names}
        for batch in micro_batches:
            inputs, draws = batch.inputs_on(self.world.device), Draws(self.seed, batch.micro_batch)
            factors = {term: batch.weight / (count or 1) for term, count in counts.items()}
            carry: dict[str, Tensor] = {}
            for phase, trained in self.objective.phases.items():
                self.networks.enable_gradients_only(trained)
                draws.seed_dropout(phase, self.world.device)
                # A network's gradients are reduced across the ranks in its last backward pass of the step.
                last = [name for name in trained if batch is micro_batches[-1] and last_phase[name] == phase]
                with self.networks.calling(self.objective.calls(phase)) as run, training_attention(attention):
                    self.world.activity.begin(Activity.FORWARD)
                    loss = run(partial(self.loss, phase, inputs, carry, factors, totals), trained, last)
                    self.world.activity.begin(Activity.BACKWARD)
                    loss.backward()
        return totals

    def loss(
        self, phase: str, inputs: Any, carry: dict[str, Tensor], factors: dict[str, float], totals: Totals
    ) -> Tensor:
        """Return one micro-batch's scaled loss for the backward pass, and add its unscaled terms to `totals`."""
        with self.precision.autocast():
            terms = self.objective.loss(phase, self.networks.modules, inputs, carry)
        # The denominators already cover all ranks, so undo the strategy's averaging of gradients over the ranks.
        return totals.add(phase, terms, factors) * (self.loss_scaler.scale * self.world.size)

    def update(self, local_totals: Totals) -> StepResult:
        """Step every optimizer and the EMA. If a loss or a gradient is not finite, all of them skip the step."""
        self.world.activity.begin(Activity.UPDATING)
        totals = local_totals.all_reduce(self.world)
        scale, trained = self.loss_scaler.scale, self.networks.trained
        norms = {name: network.optimizer.collect_gradients() / scale for name, network in trained.items()}
        skip = self.loss_scaler.update(torch.stack(list(totals.losses.values())), torch.stack(list(norms.values())))
        status = StepStatus(skip=skip, loss_scale=scale, gradient_norms=norms)
        for network in trained.values():
            network.optimizer.step(self.steps_done, self.loader.steps, status)
        if self.networks.ema:
            self.networks.ema.update(self.steps_done, status)
        return StepResult(totals=totals, gradient_norms=norms, skip=skip)
