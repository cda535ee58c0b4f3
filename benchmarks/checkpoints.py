"""How long training stands still for a checkpoint of 1.2 GB."""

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
_NOTICED_SECONDS = 0.01


def stall(folder: Path) -> Iterator[str]:
    import torch

    from benchmarks.parts import CPU
    from runner.checkpoint.save import Saver
    from runner.diagnostics.synthetic import largest_loop, one_step
    from runner.distributed.world import World
    from runner.manifest.resolve import resolve
    from runner.runs.store import Store
    from runner.train.reporting import Reporter

    torch.set_num_threads(1)
    spec = resolve(TTS, [*(f"model.{size}" for size in _SIZES), "train.micro_batch=1", "train.global_batch=1"])
    one_step(loop := largest_loop(spec.manifest, World(CPU)))
    tensors = [shard.values for part in loop.networks.state().values() for shard in part.values()]
    copies, size = [tensor.clone() for tensor in tensors], sum(tensor.nbytes for tensor in tensors)
    with minio(folder) as bucket:
        for name, store in (("disk", Store(folder / "runs")), ("S3", Store(bucket.uri))):
            run = store.new_run("stall")
            attempt = run.start_after(None, spec)
            saver = Saver(attempt, loop.world, False, Reporter(attempt, 0, 1, {}), (), lambda busy: None)
            saver.reserve(loop.networks.state())
            saver.wait()
            ratios, later, seconds = [], [], []
            for step in range(1, 4):
                began = time.monotonic()
                torch._foreach_copy_(copies, tensors)
                copied = time.monotonic()
                saver.save(step, loop.networks.state(), {})
                seconds.append(time.monotonic() - copied)
                ratios.append(seconds[-1] / (copied - began))
                held_up = 0.0
                while saver.is_writing:
                    before = time.monotonic()
                    time.sleep(0.001)
                    held_up += gap if (gap := time.monotonic() - before) > _NOTICED_SECONDS else 0
                later.append(held_up / (copied - began))
            saver.wait()
            yield (
                f"Stall for a checkpoint of {size / 1e9:.1f} GB to {name}, against a copy: "
                f"{statistics.median(ratios):.2f} ({statistics.median(seconds):.2f} s), at first {ratios[0]:.2f}; "
                f"pauses of over 10 ms while it is written add {statistics.median(later):.2f}"
            )
