"""Detects loss divergence (a "blow-up"), so that pruning keeps the last checkpoint from before it.

A false positive only costs one extra checkpoint on disk until the loss recovers, so the detector is tuned to be
sensitive.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

_WINDOW = 20
"""The span of the moving averages in steps, and the number of consecutive steps under the limit that end a blow-up."""
_WARMUP_STEPS = 10
"""The number of initial steps during which the limit is looser and may still rise."""
_SETTLING_STEPS = 100
"""After a blow-up, the number of steps that the loss gets to settle before another blow-up can be detected."""
_MAX_BLOW_UPS = 3
_REPORTED_AFTER = 3
"""The number of consecutive steps above the limit after which the user is told. One non-finite loss is enough."""


@dataclass
class _LossRange:
    """Running statistics of the loss over a stable period. The field names are part of the checkpoint format."""

    steps: int = 0
    mean: float = 0.0
    deviation: float = 0.0
    """The moving average of the absolute deviation from the mean."""
    limit: float = 0.0
    """A loss above this value counts as a blow-up."""
    left_at: int | None = None
    """The step at which the loss exceeded the limit, if it has not recovered since."""
    streak: int = 0
    """After `left_at`, the number of consecutive steps above the limit or, if negative, back under it."""

    def add(self, loss: float) -> None:
        self.steps += 1
        weight = 1 / min(self.steps, _WINDOW)
        self.mean += weight * (loss - self.mean)
        self.deviation += weight * (abs(loss - self.mean) - self.deviation)
        limit = self.mean + max(abs(self.mean) * (9 if self.steps <= _WARMUP_STEPS else 1), 6 * self.deviation)
        # After warmup the limit can only decrease, so that a slow rise is detected too.
        self.limit = limit if self.steps <= _WARMUP_STEPS + 1 else min(self.limit, limit)

    def contains(self, loss: float) -> bool:
        return math.isfinite(loss) and loss <= self.limit


@dataclass
class DivergenceDetector:
    """Watches the training loss for blow-ups.

    Its state depends only on the sequence of losses, and is saved with each checkpoint.
    """

    _ranges: list[_LossRange] = field(default_factory=lambda: [_LossRange()])
    """The ranges that the loss has risen out of, lowest first, followed by the current range."""

    @classmethod
    def load(cls, state: list[dict[str, Any]]) -> DivergenceDetector:
        """Restore a detector from the result of `state`."""
        return cls([_LossRange(**loss_range) for loss_range in state])

    @classmethod
    def replay(cls, records: Iterable[dict[str, Any]]) -> DivergenceDetector:
        """Rebuild a detector from logged metrics, for a checkpoint that has no detector state."""
        detector = cls()
        for record in records:
            detector.observe(record["step"], math.nan if record["loss"] is None else record["loss"])
        return detector

    def state(self) -> list[dict[str, Any]]:
        return [asdict(loss_range) for loss_range in self._ranges]

    def observe(self, step: int, loss: float) -> None:
        """Update the detector with the loss of one step."""
        current = self._ranges[-1]
        if current.steps >= (_SETTLING_STEPS if self.blow_ups else 1) and not current.contains(loss):
            current.left_at = step
            self._ranges.append(_LossRange())
            del self._ranges[1:-_MAX_BLOW_UPS]
        for depth, loss_range in enumerate(self._ranges[:-1]):
            if loss_range.contains(loss):
                loss_range.streak = min(loss_range.streak, 0) - 1
            else:
                loss_range.streak = max(loss_range.streak, 0) + (1 if math.isfinite(loss) else _REPORTED_AFTER)
            if loss_range.streak <= -_WINDOW:
                loss_range.left_at, loss_range.streak = None, 0
                del self._ranges[depth + 1 :]
                break
        if math.isfinite(loss):
            self._ranges[-1].add(loss)

    @property
    def blow_ups(self) -> list[int]:
        """The first step of each blow-up from which the loss has not recovered."""
        return [loss_range.left_at for loss_range in self._ranges if loss_range.left_at]

    @property
    def ongoing(self) -> list[int]:
        """The blow-ups to report to the user: those for which the last few losses were all above the limit."""
        return [
            loss_range.left_at
            for loss_range in self._ranges
            if loss_range.left_at and loss_range.streak >= _REPORTED_AFTER
        ]


def last_before(blow_up: int, saved: Collection[int]) -> int | None:
    """Return the latest step in `saved` that precedes a blow-up, or None.

    The loss of step N is computed with the weights of step N - 1, so that checkpoint is probably affected already, and
    is chosen only if there is no earlier one.
    """
    return max((step for step in saved if step < blow_up - 1), default=blow_up - 1 if blow_up - 1 in saved else None)
