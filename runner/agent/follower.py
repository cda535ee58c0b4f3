"""The job on every node but node 0: it starts its workers for each round that node 0 calls. See rounds.py."""

from __future__ import annotations

import secrets
import threading
import time
from typing import Any

from runner.agent.commands import RendezvousEndpoint
from runner.agent.network import resolved
from runner.agent.node import Log, Node
from runner.agent.rendezvous import POLL_SECONDS
from runner.agent.workers import run_workers
from runner.errors import Exit
from runner.processes import Silence, StopFlag, repeating
from runner.runs.attempt import HEARTBEAT_SECONDS, Attempt
from runner.runs.run import Run
from runner.storage import Location


class Follower:
    def __init__(self, attempt: Attempt, node: Node, stop: StopFlag) -> None:
        self._attempt, self._node, self._stop = attempt, node, stop
        self._log = Log(attempt.log_folder(node.rank), attempt.spec)
        self._answer: dict[str, Any] = {"process": secrets.token_hex(8), "round": None, "outcome": None}
        self._answered_at, self._answering = 0.0, threading.Lock()
        self._order: dict[str, Any] = {}
        self._silence = Silence()
        self._abort = StopFlag()
        self._exit_code: int | None = None

    def follow(self) -> int:
        with repeating(self._listen, POLL_SECONDS):
            while self._exit_code is None and not self._stop.requested:
                order = self._order
                if order and order["id"] != self._answer["round"]:
                    self._take_part(order)
                time.sleep(0.05)
        if self._attempt.exists():
            self._log.flush()
        return Exit.STOPPED if self._exit_code is None else self._exit_code

    def _take_part(self, order: dict[str, Any]) -> None:
        attempt = Attempt(Location.of(order["run"]), order["attempt"])
        self._abort = StopFlag()
        address = resolved(self._node.master)
        self._say_to_node_0(round=order["id"], outcome=None, master_address=address)
        if self._node.rank < attempt.spec.manifest.parallel.nodes:
            meeting = RendezvousEndpoint(self._node.rank, self._node.master, order["port"], address)
            outcome = vars(run_workers(attempt, self._stop, self._log.say, meeting, self._abort))
            self._say_to_node_0(
                outcome=outcome | {key: self._log.redacted(outcome[key]) for key in ("cause", "traceback")}
            )

    def _listen(self) -> None:
        self._exit_code = self._reason_to_leave()
        self._order = self._attempt.read("round") if self._exit_code is None else {}
        if self._order.get("id") != self._answer["round"]:
            self._abort.request()
        if self._exit_code is None:
            self._log.flush_if_due()
            if time.monotonic() - self._answered_at >= HEARTBEAT_SECONDS:
                self._say_to_node_0()

    def _reason_to_leave(self) -> int | None:
        """This node's exit code, once there is nothing left to wait for."""
        if not self._attempt.owns_run():
            run = Run(self._attempt.run_folder)
            if not run.attempts() or not (successor := run.latest()).in_job_of(self._attempt):
                return Exit.FINISHED
            self._log.flush()
            self._attempt, self._log = successor, Log(successor.log_folder(self._node.rank), successor.spec)
        if self._attempt.has_concluded():
            return self._node.exit_code(self._attempt.health())
        minutes = self._attempt.spec.manifest.launch.join_minutes
        # A node 0 that is there is heard every few seconds, however short the deadline.
        if self._silence.seconds(self._attempt.read("status")) > max(60 * minutes, 4 * HEARTBEAT_SECONDS):
            if self._exit_code is None:
                self._log.say(f"Node 0 never joined in launch.join_minutes = {minutes:g}.")
            return Exit.FAILED
        return None

    def _say_to_node_0(self, **news: Any) -> None:
        with self._answering:
            self._answer, self._answered_at = self._answer | news, time.monotonic()
            if self._attempt.exists():
                self._attempt.write(f"node-{self._node.rank}", self._answer | {"heartbeat": time.time()}, durable=False)
