"""Writes checkpoints in the background and reads their tensors back."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import safetensors.torch
import torch

from runner.errors import RunnerError
from runner.parallel.engine import NamedTensors
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, Checkpoints
from runner.train.reporting import Reporter

FILE_BYTES = 256 << 20


def read_tensors(checkpoint: Checkpoint, part: str) -> NamedTensors:
    return {name: tensor for data in checkpoint.read(part) for name, tensor in safetensors.torch.load(data).items()}


class Saver:
    """Training waits only for a copy into host memory. One checkpoint is written at a time."""

    def __init__(
        self, attempt: Attempt, reporter: Reporter, damaged: Collection[int], mark_busy: Callable[[bool], None]
    ) -> None:
        self._attempt, self._reporter, self._damaged, self._mark_busy = attempt, reporter, set(damaged), mark_busy
        self._checkpoints = Checkpoints(attempt.run_folder)
        self._staging: dict[str, NamedTensors] = {}
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def save(self, step: int, parts: dict[str, NamedTensors], state: dict[str, Any], *, prune: bool) -> None:
        self.wait()
        devices = set()
        for part, tensors in parts.items():
            staged = self._staging.setdefault(part, {})
            for name, tensor in tensors.items():
                if name not in staged:
                    staged[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
                staged[name].copy_(tensor, non_blocking=True)
                devices.add(tensor.device)
        for device in devices - {torch.device("cpu")}:
            torch.cuda.synchronize(device)
        self._mark_busy(True)
        self._writing = self._thread.submit(self._write, step, state, prune)

    def wait(self) -> None:
        """Until the last checkpoint is committed. Raises if it could not be."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _write(self, step: int, state: dict[str, Any], prune: bool) -> None:
        try:
            # No resume will log these steps again.
            self._reporter.flush(durable=True)
            self._checkpoints.commit(self._attempt, step, self._files(state))
            self._damaged.discard(step)
            self._reporter.saved(step)
            if prune:
                self._checkpoints.prune(self._attempt, step, self._attempt.spec.manifest.checkpoint.keep, self._damaged)
        except OSError as error:
            raise RunnerError(
                f"Saving the checkpoint of step {step} failed: {error}. Earlier ones are kept."
            ) from error
        finally:
            self._mark_busy(False)

    def _files(self, state: dict[str, Any]) -> Iterator[tuple[str, str, bytes]]:
        for part, tensors in self._staging.items():
            file: NamedTensors = {}
            size = 0
            for number, name in enumerate(sorted(tensors), 1):
                file[name] = tensors[name]
                size += tensors[name].nbytes
                if size >= FILE_BYTES or number == len(tensors):
                    yield part, ".safetensors", safetensors.torch.save(file)
                    file, size = {}, 0
        yield "state", ".json", json.dumps(state).encode()
