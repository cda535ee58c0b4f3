"""Detects that none of a node's ranks is making progress, and names the rank that blocks the others."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Mapping

import psutil

from runner.activity import Activity, ActivitySnapshot
from runner.errors import Exit
from runner.processes import StallTimer
from runner.runs.scratch import Outcome, Scratch

_MAX_RANKS_NAMED = 4


class HangDetector:
    """Compares the ranks' activity snapshots over time.

    Startup is not monitored, because downloading and encoding data may take hours.
    """

    def __init__(self, scratch: Scratch, minutes: float) -> None:
        self._scratch, self._timeout_minutes, self._stall = scratch, minutes, StallTimer()
        self._busy: dict[int, ActivitySnapshot] = {}
        self._stalled_seconds = 0.0

    def timed_out(self, ranks: Iterable[int]) -> bool:
        """Read the ranks' activity, and return whether it has been unchanged for longer than the timeout."""
        snapshots = {rank: self._scratch.activity_snapshot(rank) for rank in ranks}
        self._busy = {
            rank: snapshot
            for rank, snapshot in snapshots.items()
            if snapshot.activity != Activity.STARTING and not snapshot.waiting_for_peer
        }
        self._stalled_seconds = self._stall.seconds(snapshots) if self._busy else 0
        return self._stalled_seconds > 60 * self._timeout_minutes

    @property
    def suspects_hang(self) -> bool:
        """Whether half of the timeout has passed. Another node may time out a moment before this one does."""
        return self._stalled_seconds > 30 * self._timeout_minutes

    def diagnose(self, ranks: Mapping[int, psutil.Process]) -> Outcome:
        """Return a failed outcome that names the suspended ranks, or else the ranks that are furthest behind."""
        suspended = [rank for rank in self._busy if rank in ranks and _is_suspended(ranks[rank])]
        fewest = min(snapshot.transitions for snapshot in self._busy.values())
        culprits = suspended or sorted(rank for rank, snapshot in self._busy.items() if snapshot.transitions == fewest)
        named = ", ".join(map(str, culprits[:_MAX_RANKS_NAMED])) + ", ..." * (len(culprits) > _MAX_RANKS_NAMED)
        who = (
            f"Rank {named} hangs{' (it is suspended)' * bool(suspended)}"
            if len(culprits) == 1
            else f"Ranks {named} hang"
        )
        cause = (
            f"{who}: no progress for {self._stalled_seconds:.0f} seconds, {self._busy[culprits[0]]}. "
            f"If it is only slow, raise parallel.timeout_minutes = {self._timeout_minutes:g}."
        )
        return Outcome(culprits[0], Exit.FAILED, time.time(), cause, retry=True, hung_at=-1 if suspended else fewest)


def _is_suspended(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False
