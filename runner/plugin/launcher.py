"""The interface of a launcher, which starts `python -m runner.launch.job` on each node. That agent does the rest."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import Any, Protocol

from runner.plugin.config.manifest import Manifest
from runner.plugin.stored_run import StoredAttempt
from runner.storage import slug


@dataclass(frozen=True)
class Image:
    """A container image."""

    name: str
    id: str | None = None
    """Its id in the Docker engine that built or pulled it."""
    digest: str | None = None
    """`repository@sha256:…`, once it is in a registry."""

    @property
    def for_pods(self) -> str:
        """The most exact reference that a cluster can pull."""
        return self.digest or self.name

    @property
    def for_engine(self) -> str:
        """The most exact reference for the local Docker engine."""
        return self.id or self.for_pods


JobHandle = dict[str, Any]
"""JSON by which any machine can find a submitted job again. It is stored with the attempt."""


@dataclass(frozen=True)
class Job:
    """What is submitted: one attempt of a run."""

    attempt: StoredAttempt
    stages: list[Manifest]
    """The stages that may have to run, the run's own last. Its `[launch]` and `[resources]` apply to all of them."""
    has_checkpoint: bool = False
    token: str = field(default_factory=lambda: secrets.token_hex(3))

    @property
    def manifest(self) -> Manifest:
        """The run's own manifest."""
        return self.stages[-1]

    @property
    def name(self) -> str:
        """A unique name, which is still a valid DNS label with a node's number appended."""
        return f"runner-{slug(self.attempt.run_folder.name)}-{self.token}"

    @property
    def nodes(self) -> int:
        """The number of nodes that the largest stage needs."""
        return max(stage.parallel.nodes for stage in self.stages)

    @property
    def arguments(self) -> list[str]:
        """The arguments of `python -m runner.launch.job`."""
        return [self.attempt.run_folder.uri, str(self.attempt.number)]


@dataclass(frozen=True)
class JobState:
    """What the scheduler knows of a submitted job."""

    alive: bool
    reason: str = ""
    """Why its nodes are waiting, or why they died."""
    exists: bool = True


class Launcher(Protocol):
    """Submits jobs to one kind of scheduler or container engine."""

    def check(self, job: Job) -> list[str]:
        """Raise `UserError` if the job cannot run there, without contacting the scheduler. Return notes to print."""

    def nodes_alone_see(self, uri: str) -> bool:
        """Whether the nodes may have this path even though the submitting machine does not."""

    def render(self, job: Job, kept: Image | None) -> str:
        """Return what `submit` would send, without secrets, for `--dry-run`. It contacts and builds nothing."""

    def prepare(self, job: Job, kept: Image | None) -> tuple[JobHandle, Image | None]:
        """Connect to the scheduler and get the image ready, but start nothing. `kept` is the run's pinned one."""

    def submit(self, job: Job, handle: JobHandle, image: Image | None, *, detach: bool) -> None:
        """Start the job. Unless it is detached, it may end when this process does."""

    def interrupt(self) -> bool:
        """Signal the job that `submit` started. Return False if it has to be stopped through the run store instead."""

    def inspect(self, handle: JobHandle) -> JobState | None:
        """Ask the scheduler about the job. Return None if the run store knows all there is to know.

        Raises `runner.launch.docker.Unreachable` if the scheduler cannot be reached.
        """

    def release(self, handle: JobHandle) -> None:
        """Free the resources of a job that has ended."""

    def remove(self, handle: JobHandle) -> None:
        """Terminate the job, and delete everything that belongs to it from the scheduler."""
