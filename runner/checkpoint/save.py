"""Writes checkpoints in the background. Each rank writes its own pieces, and rank 0 commits them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.shard_files import ShardWriter, commit
from runner.distributed.shards import BlockQuantization, Shard, Shards
from runner.distributed.world import World
from runner.errors import RunnerError
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, Checkpoints
from runner.runs.retention import spared
from runner.train.precision import Diverged
from runner.train.reporting import Reporter


@dataclass
class Saver:
    """Training waits only for a copy into host memory. One checkpoint is written at a time."""

    attempt: Attempt
    world: World
    sharded: bool
    """Whether all ranks take part. If not, only rank 0 has a saver."""
    reporter: Reporter | None
    """On rank 0."""
    damaged: Collection[int]
    mark_busy: Callable[[bool], None]
    has_room: bool = False
    buffers: Collection[str] = ()
    """The names of the tensors that are no parameters. A mask or a running minimum may be infinite."""
    _staging: dict[tuple[str, ...], Tensor] = field(default_factory=dict)
    _thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "checkpoint"))
    _writing: Future[None] | None = None

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def reserve(self, parts: dict[str, Shards]) -> None:
        """Get the host memory now, in the background. Fresh pages would make the first save several times slower."""

        def touch() -> None:
            if self.world.device.type == "cuda":
                torch.cuda.set_device(self.world.device)
            for part, shards in parts.items():
                for key, shard in shards.items():
                    self._room(shard.values, part, key, "values").zero_()

        self.has_room, self._writing = True, self._thread.submit(touch)

    def save(self, step: int, parts: dict[str, Shards], state: dict[str, Any]) -> None:
        self.wait()
        staged = {
            part: {key: self._stage(shards[key], part, key) for key in sorted(shards)} for part, shards in parts.items()
        }
        if self.world.device.type == "cuda":
            torch.cuda.synchronize(self.world.device)
        self.mark_busy(True)
        self._writing = self._thread.submit(self._write, step, staged, state)

    def prune(self, newest: int, best: int | None, blow_ups: Collection[int]) -> None:
        """Remove older checkpoints, once the one of this step is committed."""
        checkpoints, spec = Checkpoints(self.attempt.run_folder), self.attempt.spec.manifest.checkpoint

        def prune(writing: Future[None] | None) -> None:
            if writing:
                writing.result()
            kept = spared(spec, [checkpoint.step for checkpoint in checkpoints.committed()], best, blow_ups)
            checkpoints.prune(self.attempt, newest, 1 if spec.keep == "all" else spec.keep, self.damaged, kept)

        if self.reporter:
            self._writing = self._thread.submit(prune, self._writing)

    def wait(self) -> None:
        """Until this rank has done its part of the last checkpoint. Raises if that could not be saved."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _room(self, tensor: Tensor, *key: str) -> Tensor:
        if key not in self._staging:
            self._staging[key] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        return self._staging[key]

    def _stage(self, shard: Shard, *name: str) -> Shard:
        def copy(tensor: Tensor, role: str) -> Tensor:
            return self._room(tensor, *name, role).copy_(tensor, non_blocking=True)

        quantization = shard.quantization and BlockQuantization(
            *map(copy, shard.quantization, BlockQuantization._fields)
        )
        return replace(shard, values=copy(shard.values, "values"), quantization=quantization)

    def _write(self, step: int, parts: dict[str, Shards], state: dict[str, Any]) -> None:
        checkpoints = Checkpoints(self.attempt.run_folder)
        try:
            self._require_finite(step, parts)
            ranks = self._write_shards(checkpoints.at(step), parts)
            if self.reporter:
                # No resume will log these steps again.
                self.reporter.flush(durable=True)
                commit(checkpoints.at(step), self.attempt, ranks, state)
                self.damaged = set(self.damaged) - {step}
                self.reporter.saved(step)
        except OSError as error:
            # What was written of it would keep a full disk full.
            with contextlib.suppress(OSError):
                checkpoints.at(step).abandon(self.attempt)
            message = f"Saving the checkpoint of step {step} failed: {str(error).rstrip('.')}. Earlier ones are kept."
            raise RunnerError(message) from error
        finally:
            self.mark_busy(False)

    def _require_finite(self, step: int, parts: dict[str, Shards]) -> None:
        shards = (item for part in ("weights", "ema") for item in parts[part].items())
        own = next((key for key, shard in shards if not _is_finite(shard.values, key in self.buffers)), None)
        if name := next(filter(None, self.world.gather(own, while_saving=True) if self.sharded else [own]), None):
            raise Diverged(
                f"The weights of step {step} are not finite, as in {name}, so they were not saved. "
                "Resume with a lower optimizer.lr and --allow-change."
            )

    def _write_shards(self, checkpoint: Checkpoint, parts: dict[str, Shards]) -> list[ShardWriter]:
        written, failure = ShardWriter(self.world.rank), None
        try:
            for part, shards in parts.items():
                written.add(checkpoint, self.attempt, part, shards, self.world.activity.pulse)
        except Exception as error:
            # The others wait for this rank's word, whatever it is.
            failure = str(error) or type(error).__name__
        own = (written, failure)
        ranks = self.world.gather(own, while_saving=True) if self.sharded else [own]
        if failures := [failure for _, failure in ranks if failure]:
            raise OSError(failures[0])
        return [written for written, _ in ranks]


def _is_finite(tensor: Tensor, may_be_infinite: bool) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    # The extremes are NaN if any value is, and finding them takes no memory.
    extremes = torch.stack(torch.aminmax(tensor if tensor.itemsize > 1 else tensor.float()))
    return not extremes.isnan().any() if may_be_infinite else bool(extremes.isfinite().all())
