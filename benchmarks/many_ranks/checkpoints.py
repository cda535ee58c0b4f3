"""Saves and resumes a sharded checkpoint with the real `Saver` and `Restorer` on every rank.

The tensors are cut into rows as FSDP cuts them. They are small, so each rank writes one file for each part.
"""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.many_ranks.traffic import ThreadRanks, new_attempt, store_traffic
from runner.checkpoint.load import Restorer, TrainedWeights
from runner.checkpoint.save import Saver
from runner.checkpoint.state import TrainingState
from runner.distributed.shards import Shard, Shards
from runner.distributed.world import World
from runner.hub.weights import meta_tensor
from runner.runs.attempt import Attempt
from runner.runs.run import Run
from runner.runs.store import Store
from runner.train.reporting import Reporter

_BLOCK = {"weight": (2048, 16), "bias": (2048,), "narrow": (200, 16)}
_SHAPES = {f"model/{block}.{name}": shape for block in range(8) for name, shape in _BLOCK.items()}
_BUFFER = "model/buffer"


def save_and_resume(store: Store, ranks: int) -> Iterator[str]:
    """Yield the counts for one save, for a resume on as many ranks and on half as many, and for deleting it."""
    attempt = new_attempt(store, ranks)
    with store_traffic() as traffic:
        threads = save(attempt, ranks)
    checkpoint = Run(attempt.run_folder).checkpoint()
    yield f"Files in a checkpoint: {len(checkpoint.folder.names())}"
    yield f"A save: {traffic['requests']} requests; {sum(threads.received) / 1e6:.1f} MB in host collectives"
    stored = sum(entry["size"] for name, entry in checkpoint.files.items() if name.endswith(".safetensors"))
    for readers in (ranks, ranks // 2):
        with store_traffic() as traffic:
            threads = resume(attempt, readers)
        yield (
            f"A resume on {readers} ranks: {traffic['requests']} requests for {traffic['bytes'] / 1e6:.1f} MB, of "
            f"{stored / 1e6:.1f} MB of shard files; {sum(threads.received) / 1e6:.1f} MB in host collectives"
        )
    with store_traffic() as traffic:
        checkpoint.remove()
    yield f"Deleting it: {traffic['requests']} requests"


def save(attempt: Attempt, ranks: int) -> ThreadRanks:
    """Save step 1 from this many ranks."""

    def work(world: World) -> None:
        reporter = Reporter(attempt, step=0, total_steps=1, last_metrics={}) if world.is_main else None
        saver = Saver(attempt=attempt, world=world, sharded=True, progress=reporter, mark_busy=lambda _: None)
        saver.save(1, _state(world, with_replicated=world.is_main), TrainingState())
        saver.wait()

    (threads := ThreadRanks(ranks)).run(work)
    return threads


def resume(attempt: Attempt, ranks: int) -> ThreadRanks:
    """Load the newest checkpoint on this many ranks, and check that each got its own values."""
    changing = {key: meta_tensor(shape) for key, shape in (_SHAPES | {_BUFFER: (4,)}).items()}
    models: Any = {"model": SimpleNamespace(changing=changing)}

    def work(world: World) -> None:
        expected = _state(world, with_replicated=True)
        loaded = {
            part: {key: shard.like(torch.zeros_like(shard.values)) for key, shard in shards.items()}
            for part, shards in expected.items()
        }

        def load(sources: TrainedWeights) -> None:
            for part, shards in loaded.items():
                getattr(sources, part).fill(shards)

        restorer = Restorer(
            attempt=attempt, manifest=attempt.spec.manifest, meta_models=models, scratch=Path(), world=world
        )
        restorer.assets()
        restorer.frozen_weights()
        restorer.restore(load)
        for part, shards in expected.items():
            if wrong := [key for key in shards if not torch.equal(shards[key].values, loaded[part][key].values)]:
                raise RuntimeError(f"Rank {world.rank} loaded other values for {wrong[0]} than were saved.")

    with contextlib.redirect_stdout(io.StringIO()):
        (threads := ThreadRanks(ranks)).run(work)
    return threads


def _state(world: World, *, with_replicated: bool) -> dict[str, Shards]:
    """Return a rank's shards, each counting up from its start. The buffer and Adam's step counts are replicated."""
    weights: Shards = {}
    for number, (key, shape) in enumerate(_SHAPES.items()):
        size = math.ceil(shape[0] / world.size) * math.prod(shape[1:])
        start = world.rank * size
        weights[key] = Shard.of(torch.arange(start, start + size) + number / 32, shape, start)
    held = [key for key, shard in weights.items() if shard.values.numel()]
    optimizer = {f"{key}/{moment}": weights[key] for key in held for moment in ("exp_avg", "exp_avg_sq")}
    if with_replicated:
        weights[_BUFFER] = Shard.whole(torch.ones(4))
        optimizer |= {f"{key}/step": Shard.whole(torch.ones(())) for key in held}
    return {"weights": weights, "ema": weights, "optimizer": optimizer}
