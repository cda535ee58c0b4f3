"""Tracks every step's loss and skip decision on the host, without a host sync in every step."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from runner.errors import listing
from runner.runs.divergence import DivergenceDetector
from runner.train.loader import Loader
from runner.train.loop import StepResult

_MAX_PENDING = 1000
_MAX_ROWS_LISTED = 256


class StepMonitor:
    """Queues each step's results on the device, and reads them when logging or saving syncs anyway."""

    def __init__(self, loader: Loader, detector: DivergenceDetector) -> None:
        self._loader, self.detector = loader, detector
        self._pending: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, step: int, result: StepResult) -> None:
        self._pending[step] = (next(iter(result.totals.losses.values())), result.skip)
        if len(self._pending) >= _MAX_PENDING:
            self.read()

    def read(self) -> None:
        """Pass the queued losses to the divergence detector, and log the skipped steps. This causes a host sync."""
        pending, self._pending = self._pending, {}
        if not pending:
            return
        losses, skips = (torch.stack(column).tolist() for column in zip(*pending.values(), strict=True))
        for step, loss, skip in zip(pending, losses, skips, strict=True):
            self.detector.observe(step, loss)
            if skip and self._loader.world.is_main:
                print(self._describe_skip(step, loss))

    def _describe_skip(self, step: int, loss: float) -> str:
        loader, train = self._loader, self._loader.manifest.train
        if not math.isfinite(loss):
            reason = "its loss is not finite"
        elif train.spike_loss is not None and loss >= train.spike_loss:
            reason = f"its loss of {loss:.4g} reaches train.spike_loss"
        elif loader.manifest.precision.compute == "fp16":
            reason = "a gradient is not finite, which is usual in fp16 until the loss scale has settled"
        else:
            reason = "a gradient or an auxiliary loss is not finite"
        rows = list(dict.fromkeys(loader.order.rows(step - 1, range(train.global_batch))))
        labels = [loader.data.index.label(row) for row in rows]
        return f"Step {step} was skipped: {reason}. The rows in its batch:\n{listing(labels, _MAX_ROWS_LISTED)}"
