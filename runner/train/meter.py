"""How much has been trained, and how fast."""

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
"""The metrics that depend on the machine, and so differ after a resume."""


@dataclass
class Meter:
    device: torch.device
    samples: int = 0
    tokens: int = 0
    seconds_per_token: float | None = None
    """If all devices computed at their peak."""
    _steps: int = 0
    _waited: float = 0.0
    _paused: float = 0.0
    _last: tuple[float, ...] = field(default_factory=tuple)

    def timing(self, steps: Iterable[T]) -> Iterator[T]:
        """Passes the loader's work on, and adds up how long it took to come."""
        self._last, asked = self._now(), time.monotonic()
        for work in steps:
            self._waited += time.monotonic() - asked
            yield work
            asked = time.monotonic()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time spent inside out of the rates."""
        start = time.monotonic()
        yield
        self._paused += time.monotonic() - start

    def count(self, samples: int, tokens: float) -> None:
        self._steps, self.samples, self.tokens = self._steps + 1, self.samples + samples, self.tokens + round(tokens)

    def figures(self) -> dict[str, float]:
        """The rates are over the time since the last call."""
        last, self._last = self._last, self._now()
        seconds, steps, samples, tokens, waited = (now - before for now, before in zip(self._last, last, strict=True))
        found = {"samples": self.samples, "steps_per_second": steps / seconds, "samples_per_second": samples / seconds}
        if self.tokens:
            found |= {"tokens": self.tokens, "tokens_per_second": tokens / seconds}
        if self.seconds_per_token:
            found["mfu"] = self.seconds_per_token * tokens / seconds
        on_gpu = self.device.type == "cuda"
        memory = torch.cuda.max_memory_allocated(self.device) if on_gpu else psutil.Process().memory_info().rss
        return {**found, "data_wait": waited / seconds, "memory_gib": memory / 2**30}

    def _now(self) -> tuple[float, ...]:
        return time.monotonic() - self._paused, self._steps, self.samples, self.tokens, self._waited
