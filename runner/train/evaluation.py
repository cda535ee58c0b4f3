"""Computes the objective's losses and metrics on the held-out rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch

from runner.errors import UserError, suggest
from runner.plugin import EMA_NETWORK, MAIN, TOKENS, Draws, LossTerm, Metric
from runner.train.loader import Loader
from runner.train.loop import Loop
from runner.train.totals import Totals


def require_metric(name: str, loader: Loader, sample_metrics: Sequence[str] = ()) -> None:
    """Raise a UserError if `checkpoint.best` names a metric that evaluation does not report."""
    known = ["loss", *loader.held_out_counts().keys() - {TOKENS}, *sample_metrics]
    if name not in known:
        raise UserError(f'checkpoint.best: evaluation reports no "{name}". {suggest(name, known, "It reports")}')


@torch.no_grad()
def evaluate(loop: Loop, *, use_ema: bool, interrupted: Callable[[], bool]) -> dict[str, float] | None:
    """Return the `eval/` metrics over all held-out rows, or None if a stop request interrupted it.

    The random draws are the same at every step, so that evaluations are comparable. All ranks call this together.
    """
    networks = loop.networks.modules | ({MAIN: loop.networks.modules[EMA_NETWORK]} if use_ema else {})
    sums: dict[str, dict[str, LossTerm | Metric]] = {phase: {} for phase in loop.objective.phases}
    counts: dict[str, float] = defaultdict(float)
    batches = loop.loader.held_out_batches(loop.steps_done)
    while True:
        # If loading fails, this rank still joins the all-reduce of one flag that `interrupted` makes.
        with loop.world.announcing_failure(1):
            if (batch := next(batches, None)) is None:
                break
        if interrupted():
            return None
        inputs, draws = batch.inputs_on(loop.world.device), Draws(loop.seed, batch.micro_batch)
        carry: dict[str, torch.Tensor] = {}
        for phase, phase_sums in sums.items():
            draws.seed_dropout(phase, loop.world.device)
            with loop.networks.calling(None) as run, loop.precision.autocast():
                terms = run(partial(loop.objective.loss, phase, networks, inputs, carry))
            for name, term in terms.items():
                previous = phase_sums[name].sum if name in phase_sums else 0
                phase_sums[name] = term._replace(sum=previous + term.sum.double() * batch.weight)
        # Phases that have a term of the same name share its count, so it is added only once.
        for name in dict.fromkeys(name for phase_sums in sums.values() for name in phase_sums):
            counts[name] += batch.counts.get(name, 0) * batch.weight

    totals, global_counts = Totals(), loop.world.sum_on_host(list(counts.values()))
    factors = {name: 1 / (count or 1) for name, count in zip(counts, global_counts, strict=True)}
    for phase, phase_sums in sums.items():
        totals.add(phase, phase_sums, factors)
    return {f"eval/{key}": value for key, value in totals.all_reduce(loop.world).to_metrics().items()}
