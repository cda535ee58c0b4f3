"""Notices that none of a node's ranks gets on, and says which holds the others up."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Mapping

import psutil

from runner.activity import Activity, ActivitySnapshot
from runner.errors import Exit
from runner.processes import Silence
from runner.runs.scratch import Outcome, Scratch

_MOST_NAMED = 4


class HangWatch:
    """The start is not watched: it may download and encode for hours."""

    def __init__(self, scratch: Scratch, minutes: float) -> None:
        self._scratch, self._minutes, self._silence = scratch, minutes, Silence()
        self._busy: dict[int, ActivitySnapshot] = {}
        self._seconds = 0.0

    def look(self, ranks: Iterable[int]) -> bool:
        """Whether the deadline has passed."""
        seen = {rank: self._scratch.sighting(rank) for rank in ranks}
        self._busy = {rank: own for rank, own in seen.items() if own.doing != Activity.STARTING and not own.patient}
        self._seconds = self._silence.seconds(seen) if self._busy else 0
        return self._seconds > 60 * self._minutes

    @property
    def suspects(self) -> bool:
        """Another node's deadline may pass a moment before this one's."""
        return self._seconds > 30 * self._minutes

    def verdict(self, ranks: Mapping[int, psutil.Process]) -> Outcome:
        suspended = [rank for rank in self._busy if rank in ranks and _is_suspended(ranks[rank])]
        fewest = min(own.moves for own in self._busy.values())
        last = suspended or sorted(rank for rank, own in self._busy.items() if own.moves == fewest)
        named = ", ".join(map(str, last[:_MOST_NAMED])) + ", ..." * (len(last) > _MOST_NAMED)
        who = f"Rank {named} hangs{' (it is suspended)' * bool(suspended)}" if len(last) == 1 else f"Ranks {named} hang"
        cause = (
            f"{who}: nothing has moved for {self._seconds:.0f} seconds, {self._busy[last[0]]}. "
            f"If that is only slow, raise parallel.timeout_minutes = {self._minutes:g}."
        )
        return Outcome(last[0], Exit.FAILED, time.time(), cause, retry=True, hung_at=-1 if suspended else fewest)


def _is_suspended(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False
