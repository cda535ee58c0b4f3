"""What a launcher does: it gets `python -m runner.launch.job` running on each node. The job does the rest."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import Any, Protocol

from runner.plugin.config.manifest import Manifest
from runner.plugin.stored_run import StoredAttempt
from runner.storage import slug


@dataclass(frozen=True)
class Image:
    name: str
    id: str | None = None
    """In the engine that built or pulled it."""
    digest: str | None = None
    """`repository@sha256:…`, once it is in a registry."""

    @property
    def for_pods(self) -> str:
        return self.digest or self.name

    @property
    def for_engine(self) -> str:
        return self.id or self.for_pods


JobHandle = dict[str, Any]
"""JSON, stored with the attempt, by which any machine finds a submitted job again."""


@dataclass(frozen=True)
class Job:
    attempt: StoredAttempt
    stages: list[Manifest]
    """Those that may have to run, the run's own last. Its `[launch]` and `[resources]` hold for all of them."""
    has_checkpoint: bool = False
    token: str = field(default_factory=lambda: secrets.token_hex(3))

    @property
    def manifest(self) -> Manifest:
        return self.stages[-1]

    @property
    def name(self) -> str:
        """Unique, and valid as a DNS label with a node's number after it."""
        return f"runner-{slug(self.attempt.run_folder.name)}-{self.token}"

    @property
    def nodes(self) -> int:
        return max(stage.parallel.nodes for stage in self.stages)

    @property
    def arguments(self) -> list[str]:
        return [self.attempt.run_folder.uri, str(self.attempt.number)]


@dataclass(frozen=True)
class JobState:
    alive: bool
    reason: str = ""
    """Why its nodes are waiting, or why they died."""
    exists: bool = True


class Launcher(Protocol):
    def check(self, job: Job) -> list[str]:
        """Raise UserError for what this job could not do there, without asking any engine. Gives notes to print."""

    def nodes_alone_see(self, uri: str) -> bool:
        """Whether the nodes may have this path though the submitting machine does not."""

    def render(self, job: Job, kept: Image | None) -> str:
        """What `submit` would send, without secrets. It asks no engine and builds nothing."""

    def prepare(self, job: Job, kept: Image | None) -> tuple[JobHandle, Image | None]:
        """Reach the engine and ready the image; `kept` is the one that the run has pinned. Nothing starts yet."""

    def submit(self, job: Job, handle: JobHandle, image: Image | None, *, detach: bool) -> None:
        """Unless detached, the job may end with this process."""

    def interrupt(self) -> bool:
        """Signal the job that `submit` started. False if it must be told through the run store."""

    def inspect(self, handle: JobHandle) -> JobState | None:
        """None if the run store knows all there is to know. Raises Unreachable if the engine cannot be asked."""

    def release(self, handle: JobHandle) -> None:
        """Free what a job holds after it has ended."""

    def remove(self, handle: JobHandle) -> None:
        """End the job and delete all that belongs to it in the engine."""
