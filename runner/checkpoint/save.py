"""Saves checkpoints in the background.

1. `Saver.save` copies this rank's shards into host memory. Training waits only for this copy.
2. A background thread checks that the weights are finite, and writes the shards to files.
3. Rank 0 gathers the list of every rank's files, writes the index and the state, and commits the checkpoint.
4. `Saver.prune` removes older checkpoints, once the next step has shown that the new weights are usable.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from runner.checkpoint.shard_files import ShardWriter, commit
from runner.checkpoint.state import TrainingState
from runner.distributed.shards import BlockQuantization, Shard, Shards
from runner.distributed.world import World
from runner.errors import RunnerError
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, Checkpoints
from runner.runs.retention import protected_steps


class NonFiniteWeights(RunnerError):
    """The weights hold NaN or infinity, so they were not saved."""


class ProgressLog(Protocol):
    """The run's record of metrics and progress, which must be on storage before a checkpoint is committed."""

    def flush(self, *, durable: bool = False) -> None: ...

    def saved(self, step: int) -> None: ...


class Saver:
    """Writes one rank's part of each checkpoint, one checkpoint at a time.

    Args:
        sharded: Whether all ranks write shards. If not, only rank 0 has a saver.
        progress: Given on rank 0, and None on the other ranks.
        mark_busy: Tells the supervisor whether a write is in progress, so that it lets the write finish.
        corrupt_steps: Checkpoints known to be corrupt, which do not count toward `checkpoint.keep`.
        buffer_names: Tensors that are not parameters. A mask or a running minimum may be infinite.
    """

    def __init__(
        self,
        *,
        attempt: Attempt,
        world: World,
        sharded: bool,
        progress: ProgressLog | None,
        mark_busy: Callable[[bool], None],
        corrupt_steps: Collection[int] = (),
        buffer_names: Collection[str] = (),
    ) -> None:
        self.sharded, self.mark_busy = sharded, mark_busy
        self.has_reserved = False
        self._attempt, self._world, self._progress = attempt, world, progress
        self._writers = world.for_saving() if sharded else World(world.device)
        self._corrupt_steps, self._buffer_names = set(corrupt_steps), buffer_names
        self._checkpoints = Checkpoints(attempt.run_folder)
        self._staging: dict[tuple[str, ...], Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def reserve(self, parts: dict[str, Shards]) -> None:
        """Allocate the host memory in the background. Page faults would make the first save several times slower."""

        def allocate() -> None:
            if self._world.device.type == "cuda":
                torch.cuda.set_device(self._world.device)
            for part, shards in parts.items():
                for key, shard in shards.items():
                    self._staging_tensor(shard.values, part, key, "values").zero_()

        self.has_reserved = True
        self._pending = self._thread.submit(allocate)

    def save(self, step: int, parts: dict[str, Shards], state: TrainingState) -> None:
        """Copy the shards of each part to host memory, and start writing them."""
        self.wait()
        staged = {
            part: {key: self._stage(shards[key], part, key) for key in sorted(shards)} for part, shards in parts.items()
        }
        if self._world.device.type == "cuda":
            torch.cuda.synchronize(self._world.device)
        self.mark_busy(True)
        self._pending = self._thread.submit(self._write, step, staged, state)

    def prune(self, newest: int, best: int | None, blow_ups: Collection[int]) -> None:
        """Remove the checkpoints that `[checkpoint]` does not keep, after that of step `newest` is committed."""
        spec = self._attempt.spec.manifest.checkpoint

        def prune(write: Future[None] | None) -> None:
            if write:
                write.result()
            protected = protected_steps(
                spec, [checkpoint.step for checkpoint in self._checkpoints.committed()], best, blow_ups
            )
            keep = 1 if spec.keep == "all" else spec.keep
            self._checkpoints.prune(self._attempt, newest, keep, self._corrupt_steps, protected)

        if self._world.is_main:
            self._pending = self._thread.submit(prune, self._pending)

    def wait(self) -> None:
        """Block until this rank has written its part of the last checkpoint. Raise if the save failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_if_failed(self) -> None:
        """Raise the error of a background save that has failed, without blocking."""
        if self._pending and self._pending.done():
            self.wait()

    def _staging_tensor(self, tensor: Tensor, *key: str) -> Tensor:
        """Return the host tensor that every save copies `tensor` into."""
        if key not in self._staging:
            self._staging[key] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        return self._staging[key]

    def _stage(self, shard: Shard, *name: str) -> Shard:
        def copy(tensor: Tensor, role: str) -> Tensor:
            return self._staging_tensor(tensor, *name, role).copy_(tensor, non_blocking=True)

        quantization = shard.quantization and BlockQuantization(
            *map(copy, shard.quantization, BlockQuantization._fields)
        )
        return replace(shard, values=copy(shard.values, "values"), quantization=quantization)

    def _write(self, step: int, parts: dict[str, Shards], state: TrainingState) -> None:
        checkpoint = self._checkpoints.at(step)
        try:
            self._require_finite(step, parts)
            writers = self._write_shards(checkpoint, parts)
            if self._progress:
                # A resume from this checkpoint will not log the steps before it again.
                self._progress.flush(durable=True)
                commit(checkpoint, self._attempt, writers, state.dump())
                self._corrupt_steps.discard(step)
                self._progress.saved(step)
        except OSError as error:
            # Remove the partial files, which would keep a full disk full.
            with contextlib.suppress(OSError):
                checkpoint.abandon(self._attempt)
            message = f"Saving the checkpoint of step {step} failed: {str(error).rstrip('.')}. Earlier ones are kept."
            raise RunnerError(message) from error
        finally:
            self.mark_busy(False)

    def _require_finite(self, step: int, parts: dict[str, Shards]) -> None:
        shards = (item for part in ("weights", "ema") for item in parts[part].items())
        local = next((key for key, shard in shards if not _is_finite(shard.values, key in self._buffer_names)), None)
        if name := self._writers.first(local):
            raise NonFiniteWeights(
                f"The weights of step {step} are not finite (see {name}), so they were not saved. "
                "Resume with a lower optimizer.lr and --allow-change."
            )

    def _write_shards(self, checkpoint: Checkpoint, parts: dict[str, Shards]) -> list[ShardWriter]:
        """Write this rank's files, and return what every rank wrote on rank 0. Raise on all ranks if any failed."""
        writer, failure = ShardWriter(self._world.rank), None
        try:
            for part, shards in parts.items():
                writer.add(checkpoint, self._attempt, part, shards, self._world.activity.pulse)
        except Exception as error:
            # The other ranks wait in the collective below, so this rank must reach it whatever went wrong.
            failure = str(error) or type(error).__name__
        if failure := self._writers.first(failure):
            raise OSError(failure)
        return self._writers.gather_on_main(writer)


def _is_finite(tensor: Tensor, allow_infinity: bool) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    # The minimum and maximum are NaN if any value is. Unlike isfinite(), they need no temporary of the tensor's size.
    extremes = torch.stack(torch.aminmax(tensor if tensor.itemsize > 1 else tensor.float()))
    return not extremes.isnan().any() if allow_infinity else bool(extremes.isfinite().all())
