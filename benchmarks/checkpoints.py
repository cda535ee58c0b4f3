"""Measures how long training pauses for a checkpoint of 1.2 GB."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.racing import TTS
from benchmarks.s3_server import minio

_SIZES = (
    "width=768",
    "blocks=8",
    "heads=8",
    "mlp_width=2560",
    "modulation_rank=48",
    "max_frames=8",
    "text.max_tokens=8",
)
_MIN_PAUSE_SECONDS = 0.01


def stall(folder: Path) -> Iterator[str]:
    """Yield the pause for a save to disk and to S3, relative to the time of one in-memory copy."""
    import torch

    from benchmarks.parts import CPU
    from runner.checkpoint.save import Saver
    from runner.checkpoint.state import TrainingState
    from runner.diagnostics.synthetic import one_step, synthetic_loop
    from runner.distributed.world import World
    from runner.manifest.resolve import resolve
    from runner.runs.store import Store
    from runner.train.reporting import Reporter

    torch.set_num_threads(1)
    spec = resolve(TTS, [*(f"model.{size}" for size in _SIZES), "train.micro_batch=1", "train.global_batch=1"])
    one_step(loop := synthetic_loop(spec.manifest, World(CPU)))
    tensors = [shard.values for part in loop.networks.state().values() for shard in part.values()]
    copies, size = [tensor.clone() for tensor in tensors], sum(tensor.nbytes for tensor in tensors)
    with minio(folder) as bucket:
        for name, store in (("disk", Store(folder / "runs")), ("S3", Store(bucket.uri))):
            run = store.new_run("stall")
            attempt = run.start_after(None, spec)
            reporter = Reporter(attempt, step=0, total_steps=1, last_metrics={})
            saver = Saver(attempt=attempt, world=loop.world, sharded=False, progress=reporter, mark_busy=lambda _: None)
            saver.reserve(loop.networks.state())
            saver.wait()
            ratios, background_ratios, seconds = [], [], []
            for step in range(1, 4):
                began = time.monotonic()
                torch._foreach_copy_(copies, tensors)
                copied = time.monotonic()
                saver.save(step, loop.networks.state(), TrainingState())
                seconds.append(time.monotonic() - copied)
                ratios.append(seconds[-1] / (copied - began))
                paused = 0.0
                while saver.is_writing:
                    before = time.monotonic()
                    time.sleep(0.001)
                    paused += gap if (gap := time.monotonic() - before) > _MIN_PAUSE_SECONDS else 0
                background_ratios.append(paused / (copied - began))
            saver.wait()
            yield (
                f"Stall for a checkpoint of {size / 1e9:.1f} GB to {name}, against a copy: "
                f"{statistics.median(ratios):.2f} ({statistics.median(seconds):.2f} s), at first {ratios[0]:.2f}; "
                f"pauses of over 10 ms while it is written add {statistics.median(background_ratios):.2f}"
            )
