"""Counts the store requests of a job that is training, with the real supervisor and followers on a simulated clock.

Requests take no time on that clock, so every poll comes as often as it can. Rank 0 logs all the time. The data, the
checkpoints, the trackers and the summary, which is written once, are left out.
"""

from __future__ import annotations

import contextlib
import heapq
import io
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

from benchmarks.many_ranks import RANKS_PER_NODE
from benchmarks.many_ranks.traffic import new_attempt, store_traffic
from runner.agent import follower, rendezvous, supervisor
from runner.agent.node import Node
from runner.errors import Exit
from runner.processes import StopFlag
from runner.runs.attempt import HEARTBEAT_SECONDS, Attempt
from runner.runs.scratch import Outcome
from runner.runs.store import Store
from runner.train.reporting import Reporter

_MEASURED_SECONDS = 2 * HEARTBEAT_SECONDS
_REPORTER_SECONDS = 2


class _Clock:
    """Stands in for the `time` module and for `repeating`. Time passes only in `advance`."""

    def __init__(self) -> None:
        self._now, self._numbers, self._lock = float(HEARTBEAT_SECONDS), itertools.count(), threading.Lock()
        self._due: list[tuple[float, int, float, Callable[[], None]]] = []

    def monotonic(self) -> float:
        return self._now

    time = monotonic

    def sleep(self, seconds: float) -> None:
        time.sleep(0.2)

    @contextlib.contextmanager
    def repeating(self, action: Callable[[], None], seconds: float) -> Iterator[None]:
        with self._lock:
            heapq.heappush(self._due, (self._now + seconds, next(self._numbers), seconds, action))
        yield

    def advance(self, seconds: float) -> None:
        """Call the repeated actions that fall due within `seconds`."""
        end = self._now + seconds
        while self._due and self._due[0][0] <= end:
            with self._lock:
                self._now, number, period, action = self._due[0]
                heapq.heapreplace(self._due, (self._now + period, number, period, action))
            action()
        self._now = end


def requests_per_minute(store: Store, nodes: int) -> int:
    """Return the requests of all nodes in a minute of training."""
    attempt = new_attempt(store, nodes * RANKS_PER_NODE, "log.trackers=[]")
    clock, stop, ended, working = _Clock(), StopFlag(), threading.Event(), list[int]()

    def run_workers(attempt: Attempt, stop: StopFlag, say: Callable[[str], None], endpoint: Any, abort: Any) -> Outcome:
        reporter = Reporter(attempt, step=0, total_steps=1, last_metrics={})

        def log() -> None:
            reporter.log_step(
                int(clock.time()), {"loss": 1 / clock.time(), "steps_per_second": 1, "lr": 1, "skipped_steps": 0}
            )
            reporter.flush()

        with contextlib.ExitStack() as rank_0:
            if endpoint.node_rank == 0:
                rank_0.enter_context(clock.repeating(log, _REPORTER_SECONDS))
                rank_0.enter_context(clock.repeating(lambda: say("step"), rendezvous.POLL_SECONDS))
            working.append(endpoint.node_rank)
            ended.wait()
        return Outcome(0, Exit.STOPPED, 0)

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(mock.patch("runner.agent.node.time", clock))
        stack.enter_context(mock.patch.object(supervisor.Supervisor, "_record_inputs"))
        stack.enter_context(mock.patch.object(supervisor.Supervisor, "_summarize_once_training"))
        for module in (follower, rendezvous, supervisor):
            stack.enter_context(mock.patch.multiple(module, time=clock, repeating=clock.repeating))
        for module in (follower, rendezvous):
            stack.enter_context(mock.patch.object(module, "run_workers", run_workers))
        pool = stack.enter_context(ThreadPoolExecutor(nodes))
        stack.callback(ended.set)
        stack.callback(stop.request)
        agents: list[Any] = [pool.submit(supervisor.Supervisor(attempt, stop, Node()).supervise)]
        agents += [pool.submit(follower.Follower(attempt, Node(rank), stop).follow) for rank in range(1, nodes)]
        while len(working) < nodes:
            _require_running(agents)
            clock.advance(rendezvous.POLL_SECONDS)
            time.sleep(0.5)
        with store_traffic() as traffic:
            clock.advance(_MEASURED_SECONDS)
        _require_running(agents)
    return traffic["requests"] * 60 // _MEASURED_SECONDS


def _require_running(agents: list[Any]) -> None:
    if results := [agent.result() for agent in agents if agent.done()]:
        raise RuntimeError(f"An agent has ended early, with {results[0]}.")
