"""The objective's losses and measures on the held-out rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch

from runner.errors import UserError, suggest
from runner.plugin import EMA_NETWORK, MAIN, TOKENS, Draws, LossTerm, Metric
from runner.train.loader import Loader
from runner.train.loop import Loop
from runner.train.totals import Totals


def require_metric(name: str, loader: Loader, on_samples: Sequence[str] = ()) -> None:
    known = ["loss", *loader.held_out_counts().keys() - {TOKENS}, *on_samples]
    if name not in known:
        raise UserError(f'checkpoint.best: evaluation gives no "{name}". {suggest(name, known, "It gives")}')


@torch.no_grad()
def evaluate(loop: Loop, *, use_ema: bool, interrupted: Callable[[], bool]) -> dict[str, float] | None:
    """Every held-out row once, with the same noise at every step. None if the run was told to stop."""
    networks = loop.networks.modules | ({MAIN: loop.networks.modules[EMA_NETWORK]} if use_ema else {})
    sums: dict[str, dict[str, LossTerm | Metric]] = {phase: {} for phase in loop.objective.phases}
    counts: dict[str, float] = defaultdict(float)
    items = loop.loader.held_out_work(loop.done)
    while True:
        # `interrupted` is one flag that the ranks agree on.
        with loop.world.announcing_failure(1):
            if (item := next(items, None)) is None:
                break
        if interrupted():
            return None
        inputs, draws = item.inputs_on(loop.world.device), Draws(loop.seed, item.micro_batch)
        carry: dict[str, torch.Tensor] = {}
        for phase, own in sums.items():
            draws.seed_dropout(phase, loop.world.device)
            with loop.networks.calling(None) as run, loop.formats.autocast():
                terms = run(partial(loop.objective.loss, phase, networks, inputs, carry))
            for name, term in terms.items():
                own[name] = term._replace(sum=(own[name].sum if name in own else 0) + term.sum.double() * item.weight)
        # Phases that share a term's name share its count.
        for name in dict.fromkeys(name for own in sums.values() for name in own):
            counts[name] += item.counts.get(name, 0) * item.weight

    totals, everyones = Totals(), loop.world.sum_on_host(list(counts.values()))
    shares = {name: 1 / (count or 1) for name, count in zip(counts, everyones, strict=True)}
    for phase, own in sums.items():
        totals.add(phase, own, shares)
    return {f"eval/{key}": value for key, value in totals.over_ranks(loop.world).named().items()}
