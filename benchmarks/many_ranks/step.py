"""Counts the host collectives of the real loop and callbacks on rank 0, with torch's fake process group as the rest."""

from __future__ import annotations

import contextlib
import io
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.many_ranks import RANKS_PER_NODE
from benchmarks.many_ranks.traffic import new_attempt
from benchmarks.parts import CPU
from runner.checkpoint.state import TrainingState
from runner.diagnostics.synthetic import synthetic_loop
from runner.distributed.world import World
from runner.processes import StopFlag
from runner.runs.best import Best
from runner.runs.divergence import DivergenceDetector
from runner.runs.store import Store
from runner.train.callbacks import Callbacks
from runner.train.monitor import StepMonitor
from runner.train.profiling import ProfilerWindow
from runner.train.reporting import Reporter

_STEPS = 3


def host_collectives(store: Store, ranks: int) -> float:
    """Return the collectives on the host's groups in each of a few steps under FSDP, all of which are logged."""
    attempt = new_attempt(store, ranks, "log.every=1", "unset=eval", "unset=sample", "model.max_frames=8")
    manifest, stop = attempt.spec.manifest, StopFlag()
    with contextlib.ExitStack() as stack:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        stack.callback(dist.destroy_process_group)
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(mock.patch("runner.parallel.fsdp.share_timeout"))
        host: Any = dist.new_group()
        loop = synthetic_loop(manifest, World(CPU, 0, ranks, 0, RANKS_PER_NODE, host, host))
        loop.loader.order.steps_per_epoch = _STEPS
        callbacks = Callbacks(
            manifest=manifest,
            loop=loop,
            stop=stop,
            reporter=Reporter(attempt, step=0, total_steps=loop.loader.steps, last_metrics={}),
            monitor=StepMonitor(loop.loader, DivergenceDetector.replay([])),
            profiler=ProfilerWindow([], attempt.folder),
            saver=None,
            initial_state=TrainingState(),
            saved_step=0,
            best=Best(manifest.checkpoint),
            sample_requests=[],
            samples_folder=attempt.folder,
            sample_evaluation=None,
        )
        calls = stack.enter_context(mock.patch("runner.distributed.world.dist", wraps=dist)).method_calls
        after_step, counts = callbacks.after_step, list[int]()

        def count(step: int, *arguments: Any, **keywords: Any) -> None:
            after_step(step, *arguments, **keywords)
            counts.append(sum(call.kwargs.get("group") is host for call in calls))
            if step == _STEPS:
                stop.request()

        with mock.patch.object(callbacks, "after_step", count):
            loop.run(callbacks, stop)
    return counts[-1] / _STEPS
