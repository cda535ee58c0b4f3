"""This node's place in its job, and its log."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass

from runner.credentials import PLACEHOLDER, redact
from runner.errors import Exit
from runner.manifest.runspec import RunSpec
from runner.plugin.config.launch import looks_secret
from runner.runs.attempt import Health
from runner.runs.journal import Journal
from runner.storage import Location


@dataclass(frozen=True)
class Node:
    """The node's rank and the address of node 0, which the launcher passes in environment variables."""

    rank: int = 0
    master: str = "127.0.0.1"
    """Node 0's address."""
    replaced: bool = False
    """Whether a scheduler starts a replacement when this process is terminated."""

    @classmethod
    def from_environment(cls) -> Node:
        """Read the launcher's variables.

        Without RUNNER_MASTER_ADDR the job has one node, even if it happens to run inside someone's Indexed Job.
        """
        if not (master := os.environ.get("RUNNER_MASTER_ADDR")):
            return cls()
        rank = next(filter(None, map(os.environ.get, ("RUNNER_NODE_RANK", "JOB_COMPLETION_INDEX", "SLURM_NODEID"))), 0)
        return cls(int(rank), master, os.environ.get("RUNNER_REPLACED") == "1")

    def exit_code(self, health: Health) -> int:
        """Return the process's exit code for the attempt's final state.

        A scheduler replaces a node that exits with 75, so a node that the user stopped must exit with 0.
        """
        if health.interrupted:
            return Exit.STOPPED
        return 0 if self.replaced and health.state == "stopped" else health.exit_code or 0


class NodeLog:
    """Writes output to the run store and to stdout (the container's log), with secrets redacted."""

    def __init__(self, folder: Location, spec: RunSpec) -> None:
        self._journal, self._next_flush = Journal(folder, ".log"), 0.0
        # GCS allows only one write per second to the same object.
        self._flush_interval = 0 if folder.is_local else 1.1
        declared = (name for stage in spec.stages() for name in stage.manifest.launch.secrets)
        named = {name for name in declared if not PLACEHOLDER.fullmatch(name)}
        # Skip short values of variables that only look secret: they would redact ordinary words and numbers.
        values = [
            value for name, value in os.environ.items() if name in named or (len(value) >= 8 and looks_secret(name))
        ]
        self._secrets = sorted((line for v in values for line in v.splitlines() if line.strip()), key=len, reverse=True)

    def say(self, text: str) -> None:
        if text := self.redacted(text):
            self._journal.append(text)
            print(text, flush=True)

    def flush(self) -> None:
        self._journal.flush()

    def flush_if_due(self) -> None:
        if time.monotonic() >= self._next_flush:
            self.flush()
            self._next_flush = time.monotonic() + self._flush_interval

    def redacted(self, text: str) -> str:
        text = redact(text)
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text
