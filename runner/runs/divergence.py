"""Detects that the loss has blown up, so that pruning spares the last checkpoint from before.

A false alarm costs one more checkpoint on disk, until the loss is back. So the detector errs on that side.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

_WINDOW = 20
"""The steps that the moving averages span, and how many in a row under the limit end a blow-up."""
_WARM_UP = 10
_SETTLING = 100
"""After a blow-up, a further one counts once the loss has had this many steps to find its new level."""
_MOST_BLOW_UPS = 3
_REPORTED_AFTER = 3


@dataclass
class _Level:
    """A range that the loss has stayed in."""

    steps: int = 0
    mean: float = 0.0
    deviation: float = 0.0
    limit: float = 0.0
    left_at: int | None = None
    streak: int = 0
    """Once it is left: steps in a row above the limit, or if negative, back under it."""

    def add(self, loss: float) -> None:
        self.steps += 1
        weight = 1 / min(self.steps, _WINDOW)
        self.mean += weight * (loss - self.mean)
        self.deviation += weight * (abs(loss - self.mean) - self.deviation)
        limit = self.mean + max(abs(self.mean) * (9 if self.steps <= _WARM_UP else 1), 6 * self.deviation)
        # The limit only falls, so that a slow rise is caught too.
        self.limit = limit if self.steps <= _WARM_UP + 1 else min(self.limit, limit)

    def holds(self, loss: float) -> bool:
        return math.isfinite(loss) and loss <= self.limit


@dataclass
class DivergenceDetector:
    """Its state is a function of the steps' losses alone, and is saved with each checkpoint."""

    _levels: list[_Level] = field(default_factory=lambda: [_Level()])
    """Those that the loss has left, the lowest first, and then the present one."""

    @classmethod
    def load(cls, state: list[dict[str, Any]]) -> DivergenceDetector:
        return cls([_Level(**level) for level in state])

    @classmethod
    def replay(cls, records: Iterable[dict[str, Any]]) -> DivergenceDetector:
        """From logged steps, for a checkpoint that holds no detector."""
        detector = cls()
        for record in records:
            detector.observe(record["step"], math.nan if record["loss"] is None else record["loss"])
        return detector

    def state(self) -> list[dict[str, Any]]:
        return [asdict(level) for level in self._levels]

    def observe(self, step: int, loss: float) -> None:
        present = self._levels[-1]
        if present.steps >= (_SETTLING if self.blow_ups else 1) and not present.holds(loss):
            present.left_at = step
            self._levels.append(_Level())
            del self._levels[1:-_MOST_BLOW_UPS]
        for depth, level in enumerate(self._levels[:-1]):
            weight = 1 if math.isfinite(loss) else _REPORTED_AFTER
            level.streak = min(level.streak, 0) - 1 if level.holds(loss) else max(level.streak, 0) + weight
            if level.streak <= -_WINDOW:
                level.left_at, level.streak = None, 0
                del self._levels[depth + 1 :]
                break
        if math.isfinite(loss):
            self._levels[-1].add(loss)

    @property
    def blow_ups(self) -> list[int]:
        """The first step of each rise that the loss has not come back from."""
        return [level.left_at for level in self._levels if level.left_at]

    @property
    def ongoing(self) -> list[int]:
        """Those that are worth telling the user of: the last few losses were all above the limit."""
        return [level.left_at for level in self._levels if level.left_at and level.streak >= _REPORTED_AFTER]


def last_before(blow_up: int, saved: Collection[int]) -> int | None:
    """The newest of these checkpoints from before a blow-up.

    A step's loss is computed with the weights of the step before, so that step's checkpoint is only a last resort.
    """
    return max((step for step in saved if step < blow_up - 1), default=blow_up - 1 if blow_up - 1 in saved else None)
