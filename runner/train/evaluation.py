"""The objective's losses on the held-out rows."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from runner.manifest.kinds import MAIN
from runner.train.draws import Draws
from runner.train.interfaces import EMA
from runner.train.loop import Loop


def loss_names(losses: dict[str, float], first_phase: str) -> dict[str, float]:
    """`loss` is the first phase's total and `loss/TERM` a term. Later phases' totals are `loss/PHASE`."""
    return {"loss" if key == first_phase else f"loss/{key.rpartition('/')[2]}": value for key, value in losses.items()}


@torch.no_grad()
def evaluate(loop: Loop, *, use_ema: bool, interrupted: Callable[[], bool]) -> dict[str, float] | None:
    """Every held-out row once, with the same noise at every step. None if the run was told to stop."""
    networks = loop.networks.modules | ({MAIN: loop.networks.modules[EMA]} if use_ema else {})
    sums: dict[tuple[str, str], torch.Tensor] = {}
    weights: dict[str, float] = {}
    counts: dict[str, float] = defaultdict(float)
    for item in loop.loader.held_out_work(loop.done):
        if interrupted():
            return None
        inputs, draws = item.inputs_on(loop.world.device), Draws(loop.seed, item.slot)
        carry: dict[str, torch.Tensor] = {}
        for phase in loop.objective.phases:
            draws.seed_dropout(phase, loop.world.device)
            with loop.networks.calling(None) as run, loop.formats.autocast():
                terms = run(partial(loop.objective.loss, phase, networks, inputs, carry))
            for name, term in terms.items():
                sums[phase, name] = sums.get((phase, name), 0) + term.sum.double() * item.weight
                counts[name] += item.counts[name] * item.weight
                weights[name] = term.weight

    totals = loop.world.sum_on_host([float(value) for value in sums.values()])
    counts = dict(zip(counts, loop.world.sum_on_host(list(counts.values())), strict=True))
    losses = dict.fromkeys(loop.objective.phases, 0.0)
    for (phase, name), total in zip(sums, totals, strict=True):
        losses[f"{phase}/{name}"] = total / (counts[name] or 1)
        losses[phase] += weights[name] * losses[f"{phase}/{name}"]
    return {f"eval/{key}": value for key, value in loss_names(losses, next(iter(loop.objective.phases))).items()}
