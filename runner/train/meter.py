"""Measures throughput, and counts the samples and tokens trained on."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import psutil
import torch

T = TypeVar("T")

TIMED = ("steps_per_second", "samples_per_second", "tokens_per_second", "mfu", "data_wait", "memory_gib")
"""The metrics that depend on the machine, and that an exact resume therefore does not reproduce."""


@dataclass
class Meter:
    """Accumulates counts and times between log lines."""

    device: torch.device
    samples: int = 0
    tokens: int = 0
    seconds_per_token: float | None = None
    """The time per token if all devices ran at their peak FLOP/s, for MFU."""
    _steps: int = 0
    _data_wait_seconds: float = 0.0
    _paused_seconds: float = 0.0
    _last_snapshot: tuple[float, ...] = field(default_factory=tuple)

    def timing(self, steps: Iterable[T]) -> Iterator[T]:
        """Yield the loader's batches, and add up the time spent waiting for them."""
        self._last_snapshot, wait_start = self._snapshot(), time.monotonic()
        for batch in steps:
            self._data_wait_seconds += time.monotonic() - wait_start
            yield batch
            wait_start = time.monotonic()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Exclude the time spent inside the block from the throughput."""
        start = time.monotonic()
        yield
        self._paused_seconds += time.monotonic() - start

    def count(self, samples: int, tokens: float) -> None:
        """Record one step."""
        self._steps, self.samples, self.tokens = self._steps + 1, self.samples + samples, self.tokens + round(tokens)

    def metrics(self) -> dict[str, float]:
        """Return the totals, the memory use, and the throughput since the last call."""
        last, self._last_snapshot = self._last_snapshot, self._snapshot()
        seconds, steps, samples, tokens, waited = (
            now - before for now, before in zip(self._last_snapshot, last, strict=True)
        )
        metrics = {
            "samples": self.samples,
            "steps_per_second": steps / seconds,
            "samples_per_second": samples / seconds,
        }
        if self.tokens:
            metrics |= {"tokens": self.tokens, "tokens_per_second": tokens / seconds}
        if self.seconds_per_token:
            metrics["mfu"] = self.seconds_per_token * tokens / seconds
        on_gpu = self.device.type == "cuda"
        memory = torch.cuda.max_memory_allocated(self.device) if on_gpu else psutil.Process().memory_info().rss
        return {**metrics, "data_wait": waited / seconds, "memory_gib": memory / 2**30}

    def _snapshot(self) -> tuple[float, ...]:
        return time.monotonic() - self._paused_seconds, self._steps, self.samples, self.tokens, self._data_wait_seconds
