"""How node 0 has the other nodes start their workers, through the run store.

A *round* is one start of the workers on all nodes. Node 0 writes round.json, which names the run to train (it may be
an earlier stage) and a fresh port. Each other node answers in node-K.json: first that it has joined, then how its
workers ended. Silence is measured by the reader's own clock, so the nodes' clocks need not agree.
"""

from __future__ import annotations

import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from runner.agent.commands import RendezvousEndpoint
from runner.agent.node import Node
from runner.agent.workers import ORDERLY, run_workers
from runner.errors import Exit
from runner.processes import Silence, StopFlag, repeating
from runner.runs.attempt import STALE_SECONDS, Attempt
from runner.runs.scratch import Outcome

POLL_SECONDS = 0.5
ANSWER_SECONDS = 12
"""How long node 0 waits for the others' outcomes, once its own workers have ended."""


class Round:
    """Node 0's side. `job` is the attempt that the nodes were submitted for, and `attempt` the one to train."""

    def __init__(self, job: Attempt, attempt: Attempt, node: Node, stop: StopFlag) -> None:
        self._job, self._attempt, self._node, self._stop = job, attempt, node, stop
        self._id = secrets.token_hex(8)
        self._others = range(1, attempt.spec.manifest.parallel.nodes)
        self._joined: dict[int, str] = {}
        self._own_address: str | None = None
        self._silence = {rank: Silence() for rank in self._others}
        self._outcomes: dict[int, Outcome] = {}
        self._abort = StopFlag()

    def run(self, say: Callable[[str], None], report: Callable[[str | None], None]) -> Outcome:
        """`report` gets what the round is waiting for, and None once it runs."""
        if not self._others:
            report(None)
            return run_workers(self._attempt, self._stop, say, RendezvousEndpoint(), self._abort)
        with socket.create_server(("", 0)) as probe:
            meeting = RendezvousEndpoint(0, self._node.master, probe.getsockname()[1])
        order = {
            "id": self._id,
            "run": self._attempt.run_folder.uri,
            "attempt": self._attempt.number,
            "port": meeting.port,
        }
        self._job.write("round", order)
        try:
            with repeating(self._listen, POLL_SECONDS):
                if refusal := self._gather(report):
                    return refusal
                report(None)
                meeting = replace(meeting, master_address=self._own_address)
                own = run_workers(self._attempt, self._stop, say, meeting, self._abort)
                return own if own.exit_code in ORDERLY else self._cause(own)
        finally:
            self._job.write("round", {})

    def _gather(self, report: Callable[[str | None], None]) -> Outcome | None:
        minutes = self._job.spec.manifest.launch.join_minutes
        deadline = time.monotonic() + 60 * minutes
        while missing := ", ".join(str(rank) for rank in self._others if rank not in self._joined):
            report(f"Waiting for node {missing} to join.")
            if self._stop.requested:
                return Outcome(0, Exit.STOPPED, 0)
            if time.monotonic() > deadline:
                return Outcome(0, Exit.FAILED, 0, f"Node {missing} never joined in launch.join_minutes = {minutes:g}.")
            time.sleep(0.1)
        return None

    def _listen(self) -> None:
        for rank in self._others:
            answer: dict[str, Any] = self._job.read(f"node-{rank}")
            if answer.get("round") != self._id or rank in self._outcomes:
                continue
            if answer["outcome"]:
                self._outcomes[rank] = Outcome(**answer["outcome"])
            elif answer["process"] != self._joined.get(rank, answer["process"]) or (
                self._silence[rank].seconds(answer["heartbeat"]) > STALE_SECONDS
            ):
                self._outcomes[rank] = self._lost(rank)
            self._own_address = self._own_address or answer.get("master_address")
            self._joined.setdefault(rank, answer["process"])
        if any(outcome.exit_code != Exit.FINISHED for outcome in self._outcomes.values()):
            self._abort.request()

    def _cause(self, own: Outcome) -> Outcome:
        """Of all nodes' outcomes, the one that the others are an echo of."""
        deadline = time.monotonic() + ANSWER_SECONDS
        unsure = own.echo or own.hung_at is not None
        while unsure and len(self._outcomes) < len(self._others) and time.monotonic() < deadline:
            time.sleep(0.1)
        outcomes = [own, *(self._outcomes.get(rank) or self._lost(rank) for rank in self._others)]
        if hung := [outcome for outcome in outcomes if outcome.hung_at is not None]:
            return min(hung, key=lambda outcome: outcome.hung_at or 0)
        causes = [outcome for outcome in outcomes if not outcome.echo and outcome.exit_code != Exit.FINISHED]
        failures = [outcome for outcome in causes if outcome.exit_code != Exit.STOPPED]
        return (failures or causes or [own])[0]

    def _lost(self, rank: int) -> Outcome:
        return Outcome(0, Exit.FAILED, 0, f"Node {rank} was lost.", retry=self._node.replaced)
