"""The worker of benchmarks/host_time.py: times steps whose kernels do nothing, and counts what is compiled."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial

import torch
from torch._dynamo.utils import counters

from benchmarks.full_size import gpu_bytes
from benchmarks.full_size_step import loop_of_rank_0
from benchmarks.host_time import MFU, Compilation, Row, Timing
from benchmarks.simulated_gpu import runtime
from benchmarks.varied_samples import BUCKETS, varied_samples
from runner.diagnostics.synthetic import one_step
from runner.plugin import TOKENS, Draws, Manifest, MicroBatch
from runner.train.flops import seconds_per_token
from runner.train.kernels import training_attention
from runner.train.loader import LoadedMicroBatch, local_counts
from runner.train.loop import Loop

MAX_STEPS, ENOUGH_SECONDS, LATER_ROUNDS = 5, 2, 3


def time_steps(name: str, manifest: Manifest) -> Row:
    """Measure rank 0's part of a step of the largest samples: eager, and compiled if the manifest says so.

    Otherwise its blocks are only traced, to count the graphs that compiling them would give.
    """
    loop = loop_of_rank_0(manifest.with_values("train", compile=True), real=False)
    micro_batches = loop.loader[0]
    with torch.compiler.set_stance("force_eager"):
        at_peak = seconds_per_token(loop.loader.manifest, loop)
        timing = eager = _time(loop, micro_batches)
    assert at_peak, "the objective counts no tokens"
    gpu_seconds = at_peak * local_counts(micro_batches)[TOKENS] * loop.world.size / MFU
    with torch.compiler.set_stance(force_backend=None if manifest.train.compile else "eager"):
        compilation = count_compilations(loop)
    if manifest.train.compile:
        timing = _time(loop, micro_batches)
    return Row(name, gpu_bytes(manifest), gpu_seconds, eager, timing, compilation)


def _time(loop: Loop, micro_batches: list[LoadedMicroBatch]) -> Timing:
    """Return the fastest of a few steps, after one that warms up."""
    one_step(loop, micro_batches[:2])
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds, launches = list[float](), runtime.variable("launches")
    while len(seconds) < MAX_STEPS and sum(seconds) < ENOUGH_SECONDS:
        # The process's CPU time includes autograd's thread, and leaves out waiting for a core.
        launches.value, began = 0, time.process_time()
        one_step(loop, micro_batches)
        seconds.append(time.process_time() - began)
    return Timing(min(seconds), launches.value, torch.cuda.max_memory_reserved())


def count_compilations(loop: Loop) -> Compilation:
    """Run every bucket once, and then each again with other caption and sequence lengths."""
    batches, graphs = _varied_micro_batches(loop), [counters["stats"]["unique_graphs"]]
    for rounds in (1, LATER_ROUNDS):
        for _ in range(rounds * BUCKETS):
            _forward(loop, next(batches))
        graphs.append(counters["stats"]["unique_graphs"])
    # A block past the recompile limit runs eagerly, and is counted under "unimplemented".
    breaks = dict(counters["graph_break"] + counters["unimplemented"])
    return Compilation(graphs[1] - graphs[0], breaks, graphs[2] - graphs[1])


def _forward(loop: Loop, batch: LoadedMicroBatch) -> None:
    """Run a training step's forward passes. Only these can make torch.compile trace a block."""
    inputs, carry = batch.inputs_on(loop.world.device), dict[str, torch.Tensor]()
    for phase, trained in loop.objective.phases.items():
        loop.networks.enable_gradients_only(trained)
        attention = training_attention(loop.loader.manifest.train.attention)
        with loop.networks.calling(loop.objective.calls(phase)) as run, attention, loop.precision.autocast():
            run(partial(loop.objective.loss, phase, loop.networks.modules, inputs, carry))


def _varied_micro_batches(loop: Loop) -> Iterator[LoadedMicroBatch]:
    """Yield micro-batches of each bucket in turn, from changing steps and positions in a step."""
    manifest, size = loop.loader.manifest, loop.loader.manifest.train.micro_batch
    for step, samples in enumerate(varied_samples(manifest.model.largest_sample(manifest.data), size)):
        number = 3 * step % manifest.train.micro_batches
        micro_batch = MicroBatch(step, loop.loader.steps, number, range(number * size, (number + 1) * size))
        inputs, counts = loop.objective.prepare(samples, micro_batch, Draws(manifest.seed, micro_batch))
        yield LoadedMicroBatch(micro_batch, inputs, counts, 1 / loop.world.sequence.size)
