"""A job's process on one node, as its launcher describes it through the environment."""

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
    rank: int = 0
    master: str = "127.0.0.1"
    """Node 0's address."""
    replaced: bool = False
    """Whether a scheduler starts another process for this node when this one is ended."""

    @classmethod
    def from_environment(cls) -> Node:
        """A job that does not name node 0 is one node, though it may itself run in some Indexed Job."""
        if not (master := os.environ.get("RUNNER_MASTER_ADDR")):
            return cls()
        rank = next(filter(None, map(os.environ.get, ("RUNNER_NODE_RANK", "JOB_COMPLETION_INDEX", "SLURM_NODEID"))), 0)
        return cls(int(rank), master, os.environ.get("RUNNER_REPLACED") == "1")

    def exit_code(self, health: Health) -> int:
        """A scheduler replaces a node that exits 75, so one that was stopped on purpose must exit 0."""
        if health.interrupted:
            return Exit.STOPPED
        return 0 if self.replaced and health.state == "stopped" else health.exit_code or 0


class Log:
    """Output for the run store, and for the container's own log, with secrets blanked out."""

    def __init__(self, folder: Location, spec: RunSpec) -> None:
        self._journal, self._due = Journal(folder, ".log"), 0.0
        # GCS takes one write a second to an object.
        self._pause = 0 if folder.is_local else 1.1
        stated = (name for stage in spec.stages() for name in stage.manifest.launch.secrets)
        named = {name for name in stated if not PLACEHOLDER.fullmatch(name)}
        # A very short value of a variable that merely looks secret would blank out ordinary words and numbers.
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
        if time.monotonic() >= self._due:
            self.flush()
            self._due = time.monotonic() + self._pause

    def redacted(self, text: str) -> str:
        text = redact(text)
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text
