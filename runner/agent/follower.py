"""The agent on every node except node 0. It starts its workers for each round that node 0 announces.

rendezvous.py describes the protocol.
"""

from __future__ import annotations

import secrets
import threading
import time
from typing import Any

from runner.agent.network import resolve_host
from runner.agent.node import Node, NodeLog
from runner.agent.rendezvous import POLL_SECONDS
from runner.agent.script.ending import Ending
from runner.agent.script.program import run_script
from runner.agent.workers import run_workers
from runner.errors import Exit
from runner.launch.commands import RendezvousEndpoint
from runner.processes import StallTimer, StopFlag, repeating
from runner.runs.attempt import HEARTBEAT_SECONDS, Attempt
from runner.runs.run import Run
from runner.storage import Location


class Follower:
    """Polls the run store for rounds, runs this node's workers in each, and reports their outcome to node 0."""

    def __init__(self, attempt: Attempt, node: Node, stop: StopFlag) -> None:
        self._attempt, self._node, self._stop = attempt, node, stop
        self._log = NodeLog(attempt.log_folder(node.rank), attempt.spec)
        self._reply: dict[str, Any] = {"process": secrets.token_hex(8), "round": None, "outcome": None}
        self._replied_at, self._reply_lock = 0.0, threading.Lock()
        self._round: dict[str, Any] = {}
        self._round_lock = threading.Lock()
        self._node_0_stall, self._checked_at = StallTimer(), 0.0
        self._abort, self._ending = StopFlag(), Ending()
        self._exit_code: int | None = None

    def follow(self) -> int:
        """Run rounds until the job ends or this node is told to stop. Return the process's exit code."""
        with repeating(self._poll, POLL_SECONDS):
            while self._exit_code is None and not self._stop.requested:
                current_round = self._round
                if current_round and current_round["id"] != self._reply["round"]:
                    self._run_round(current_round)
                time.sleep(0.05)
        if self._attempt.exists():
            self._log.flush()
        return Exit.STOPPED if self._exit_code is None else self._exit_code

    def _run_round(self, current_round: dict[str, Any]) -> None:
        attempt = Attempt(Location.of(current_round["run"]), current_round["attempt"])
        address = resolve_host(self._node.master)
        # A poll that still saw the previous round must not abort this one.
        with self._round_lock:
            self._abort, self._ending = StopFlag(), Ending()
            self._write_reply(round=current_round["id"], outcome=None, master_address=address)
        if self._node.rank < attempt.spec.manifest.parallel.nodes:
            endpoint = RendezvousEndpoint(self._node.rank, self._node.master, current_round["port"], address)
            if attempt.is_script:
                outcome = vars(run_script(attempt, self._stop, self._log.say, endpoint, self._ending))
            else:
                outcome = vars(run_workers(attempt, self._stop, self._log.say, endpoint, self._abort))
            # Once node 0 has this outcome it may end the run, and nobody would read later lines.
            if attempt.is_script and self._attempt.exists():
                self._log.flush()
            redacted = {key: self._log.redacted(outcome[key]) for key in ("cause", "traceback")}
            self._write_reply(outcome=outcome | redacted)

    def _poll(self) -> None:
        """Read the current round, abort workers whose round is over, and write a heartbeat. Runs in a thread."""
        if not self._round_goes_on():
            self._exit_code, self._checked_at = self._exit_code_if_done(), time.monotonic()
            self._round = self._attempt.read("round") if self._exit_code is None else {}
        with self._round_lock:
            is_over = self._round.get("id") != self._reply["round"]
            if is_over:
                self._abort.request()
            self._ending.elsewhere = self._ending.elsewhere or ("failure" if is_over else self._round.get("ending"))
        if self._exit_code is None:
            self._log.flush_if_due()
            is_news = self._ending.here != self._reply.get("ending")
            if is_news or time.monotonic() - self._replied_at >= HEARTBEAT_SECONDS:
                self._write_reply()

    def _round_goes_on(self) -> bool:
        """Return whether the workers run and their round is unchanged. Unlike a full check, it is one request.

        The full check is still due once in each heartbeat interval, since a lost node 0 leaves its round as it was.
        """
        return (
            bool(self._round)
            and self._round["id"] == self._reply["round"]
            and self._reply["outcome"] is None
            and time.monotonic() - self._checked_at < HEARTBEAT_SECONDS
            and self._attempt.read("round") == self._round
        )

    def _exit_code_if_done(self) -> int | None:
        """Return this node's exit code if there is nothing left to wait for, otherwise None.

        If a replacement of node 0 has opened a new attempt in the same job, this node switches to that attempt.
        """
        if not self._attempt.owns_run():
            run = Run(self._attempt.run_folder)
            if not run.attempts() or not (successor := run.latest()).in_job_of(self._attempt):
                return Exit.FINISHED
            self._log.flush()
            self._attempt, self._log = successor, NodeLog(successor.log_folder(self._node.rank), successor.spec)
        if self._attempt.has_concluded():
            return self._node.exit_code(self._attempt.health())
        minutes = self._attempt.spec.manifest.launch.join_minutes
        # A live node 0 writes a heartbeat only every few seconds, so allow for several even if the deadline is shorter.
        if self._node_0_stall.seconds(self._attempt.read("status")) > max(60 * minutes, 4 * HEARTBEAT_SECONDS):
            if self._exit_code is None:
                self._log.say(f"Node 0 never joined in launch.join_minutes = {minutes:g}.")
            return Exit.FAILED
        return None

    def _write_reply(self, **updates: Any) -> None:
        with self._reply_lock:
            self._reply, self._replied_at = self._reply | {"ending": self._ending.here} | updates, time.monotonic()
            if self._attempt.exists():
                self._attempt.write(f"node-{self._node.rank}", self._reply | {"heartbeat": time.time()}, durable=False)
