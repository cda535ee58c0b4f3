"""The local launcher: runs the job on this machine, in the Python environment that submits it."""

from __future__ import annotations

import os
import shlex
import subprocess
import time

from runner.errors import RunnerError, UserError
from runner.launch.commands import RendezvousEndpoint, module_command, torchrun_command
from runner.plugin import Image, Job, JobHandle, JobState
from runner.processes import PARENT_VARIABLE


class LocalLauncher:
    """Starts the agent as a subprocess. Unless detached, it exits when this process does."""

    _process: subprocess.Popen[bytes]

    def check(self, job: Job) -> list[str]:
        return []

    def nodes_alone_see(self, uri: str) -> bool:
        return False

    def render(self, job: Job, kept: Image | None) -> str:
        stages = [f"# {s.name}: {shlex.join(torchrun_command(s, 'SCRATCH', RendezvousEndpoint()))}" for s in job.stages]
        command = shlex.join(module_command("runner.launch.job", *job.arguments))
        return "\n".join([command, "# The job starts torchrun for each stage:", *stages])

    def prepare(self, job: Job, kept: Image | None) -> tuple[JobHandle, Image | None]:
        return {}, None

    def submit(self, job: Job, handle: JobHandle, image: Image | None, *, detach: bool) -> None:
        self._process = subprocess.Popen(
            module_command("runner.launch.job", *job.arguments),
            env={**os.environ, PARENT_VARIABLE: "" if detach else str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL if detach else None,
            start_new_session=True,
        )
        # Wait for the agent's first status. Until then, the attempt counts as live only while this process is alive.
        while not job.attempt.read("status"):
            if self._process.poll() is not None and not job.attempt.read("status"):
                raise RunnerError(f"The job ended with code {self._process.returncode} before it could report.")
            time.sleep(0.02)

    def interrupt(self) -> bool:
        self._process.terminate()
        return True

    def inspect(self, handle: JobHandle) -> JobState | None:
        return None

    def release(self, handle: JobHandle) -> None:
        """Do nothing: the workers exit with the agent."""

    def remove(self, handle: JobHandle) -> None:
        """Do nothing: the workers exit with the agent."""


class ExternalLauncher(LocalLauncher):
    """For nodes started outside runner. It cannot submit, and as for a local job, the run store has all the state."""

    def prepare(self, job: Job, kept: Image | None) -> tuple[JobHandle, Image | None]:
        raise UserError("This run's nodes were started by hand. Start them again, or choose a launcher with --on.")
