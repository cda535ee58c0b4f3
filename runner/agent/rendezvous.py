"""The protocol by which node 0 has the other nodes start their workers. It runs over the run store.

A *round* is one start of the workers on all nodes. Node 0 writes round.json, which names the run to train (possibly an
earlier stage) and an unused port. Each other node replies in node-K.json: first that it has joined, then with its
workers' outcome. Timeouts are measured on the reader's own clock, so the nodes' clocks need not agree.

A script's ranks do not tell each other to stop. So a node on which the script is ending says why in its reply, and node
0 repeats that in round.json.
"""

from __future__ import annotations

import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from runner.agent.node import Node
from runner.agent.script.ending import Ending, combined
from runner.agent.script.program import run_script
from runner.agent.workers import CLEAN_EXITS, run_workers
from runner.errors import Exit
from runner.launch.commands import RendezvousEndpoint
from runner.processes import StallTimer, StopFlag, repeating
from runner.runs.attempt import STALE_SECONDS, Attempt
from runner.runs.scratch import Outcome

POLL_SECONDS = 0.5
OUTCOME_TIMEOUT_SECONDS = 12
"""How long node 0 waits for the other nodes' outcomes after its own workers have exited."""


class Round:
    """Node 0's side of one round.

    `job` is the attempt that the nodes were submitted for. `attempt` is the one to train, which differs for an earlier
    stage.
    """

    def __init__(self, job: Attempt, attempt: Attempt, node: Node, stop: StopFlag) -> None:
        self._job, self._attempt, self._node, self._stop = job, attempt, node, stop
        self._id = secrets.token_hex(8)
        self._other_nodes = range(1, attempt.spec.manifest.parallel.nodes)
        self._joined: dict[int, str] = {}
        self._own_address: str | None = None
        self._stalls = {rank: StallTimer() for rank in self._other_nodes}
        self._outcomes: dict[int, Outcome] = {}
        self._abort, self._ending = StopFlag(), Ending()
        self._announcement: dict[str, Any] = {}

    def run(self, say: Callable[[str], None], report: Callable[[str | None], None]) -> Outcome:
        """Wait for all nodes to join, run this node's workers, and return the outcome of the whole round.

        `report` is called with a description of what the round is waiting for, and with None once it is running.
        """
        if not self._other_nodes:
            report(None)
            return self._run_here(say, RendezvousEndpoint())
        with socket.create_server(("", 0)) as probe:
            endpoint = RendezvousEndpoint(0, self._node.master, probe.getsockname()[1])
        self._announcement = {
            "id": self._id,
            "run": self._attempt.run_folder.uri,
            "attempt": self._attempt.number,
            "port": endpoint.port,
        }
        self._job.write("round", self._announcement)
        try:
            with repeating(self._poll, POLL_SECONDS):
                if failure := self._wait_for_nodes(report):
                    return failure
                report(None)
                endpoint = replace(endpoint, master_address=self._own_address)
                own = self._run_here(say, endpoint)
                if self._attempt.is_script:
                    self._wait_for_outcomes()
                    return combined([own, *(self._outcomes.get(k) or self._lost(k) for k in self._other_nodes)])
                return own if own.exit_code in CLEAN_EXITS else self._root_cause(own)
        finally:
            self._job.write("round", {})

    def _run_here(self, say: Callable[[str], None], endpoint: RendezvousEndpoint) -> Outcome:
        if self._attempt.is_script:
            return run_script(self._attempt, self._stop, say, endpoint, self._ending, self._wait_for_outcomes)
        return run_workers(self._attempt, self._stop, say, endpoint, self._abort)

    def _wait_for_outcomes(self) -> None:
        """Wait until every node has ended or is lost. A script may still be working or uploading on the others."""
        while len(self._outcomes) < len(self._other_nodes) and self._job.owns_run():
            if self._stop.requested:
                self._ending.here = self._ending.here or "stop"
            time.sleep(0.1)

    def _wait_for_nodes(self, report: Callable[[str | None], None]) -> Outcome | None:
        """Return None once all nodes have joined, or the round's outcome if it is stopped or times out first."""
        minutes = self._job.spec.manifest.launch.join_minutes
        deadline = time.monotonic() + 60 * minutes
        while missing := ", ".join(str(rank) for rank in self._other_nodes if rank not in self._joined):
            report(f"Waiting for node {missing} to join.")
            if self._stop.requested:
                return Outcome(0, Exit.STOPPED, 0)
            if time.monotonic() > deadline:
                return Outcome(0, Exit.FAILED, 0, f"Node {missing} never joined in launch.join_minutes = {minutes:g}.")
            time.sleep(0.1)
        return None

    def _poll(self) -> None:
        """Read the other nodes' replies, and abort the local workers if a node has ended early. Runs in a thread."""
        for rank in self._other_nodes:
            reply: dict[str, Any] = self._job.read(f"node-{rank}")
            if reply.get("round") != self._id or rank in self._outcomes:
                continue
            self._ending.elsewhere = self._ending.elsewhere or reply.get("ending")
            if reply["outcome"]:
                self._outcomes[rank] = Outcome(**reply["outcome"])
            elif reply["process"] != self._joined.get(rank, reply["process"]) or (
                self._stalls[rank].seconds(reply["heartbeat"]) > STALE_SECONDS
            ):
                self._outcomes[rank] = self._lost(rank)
                self._ending.elsewhere = self._ending.elsewhere or "failure"
            self._own_address = self._own_address or reply.get("master_address")
            self._joined.setdefault(rank, reply["process"])
        if any(outcome.exit_code != Exit.FINISHED for outcome in self._outcomes.values()):
            self._abort.request()
        reason = self._ending.here or self._ending.elsewhere
        if reason and self._attempt.is_script and "ending" not in self._announcement:
            self._job.write("round", announcement := self._announcement | {"ending": reason})
            self._announcement = announcement

    def _root_cause(self, own: Outcome) -> Outcome:
        """Return the outcome that caused the round to end, rather than those that are only its consequences."""
        deadline = time.monotonic() + OUTCOME_TIMEOUT_SECONDS
        cause_unknown = own.echo or own.hung_at is not None
        while cause_unknown and len(self._outcomes) < len(self._other_nodes) and time.monotonic() < deadline:
            time.sleep(0.1)
        outcomes = [own, *(self._outcomes.get(rank) or self._lost(rank) for rank in self._other_nodes)]
        if hung := [outcome for outcome in outcomes if outcome.hung_at is not None]:
            return min(hung, key=lambda outcome: outcome.hung_at or 0)
        causes = [outcome for outcome in outcomes if not outcome.echo and outcome.exit_code != Exit.FINISHED]
        failures = [outcome for outcome in causes if outcome.exit_code != Exit.STOPPED]
        return (failures or causes or [own])[0]

    def _lost(self, rank: int) -> Outcome:
        return Outcome(0, Exit.FAILED, 0, f"Node {rank} was lost.", retry=self._node.replaced)
