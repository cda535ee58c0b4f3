"""Runs the job on this machine."""

from __future__ import annotations

import os
import shlex
import subprocess
import time

from runner.errors import RunnerError, UserError
from runner.launch.commands import module_command, torchrun_command
from runner.manifest.runspec import RunSpec
from runner.manifest.schema import Manifest
from runner.processes import PARENT_VARIABLE
from runner.runs.attempt import Attempt


class Local:
    _job: subprocess.Popen[bytes]

    def check(self, manifest: Manifest) -> None:
        if manifest.parallel.nodes > 1:
            raise UserError(
                f'"local" has one node, but parallel.nodes is {manifest.parallel.nodes}. '
                "For several processes on this machine, set parallel.processes_per_node."
            )

    def render(self, attempt: Attempt, spec: RunSpec) -> str:
        stages = [f"# {s.manifest.name}: {shlex.join(torchrun_command(s.manifest, 'SCRATCH'))}" for s in spec.stages()]
        return "\n".join([shlex.join(self._command(attempt)), "# The job starts torchrun for each stage:", *stages])

    def submit(self, attempt: Attempt, *, detach: bool) -> None:
        environment = {**os.environ, PARENT_VARIABLE: "" if detach else str(os.getpid())}
        with open(os.devnull, "r+b") as nowhere:
            self._job = subprocess.Popen(
                self._command(attempt),
                env=environment,
                stdin=nowhere,
                stdout=nowhere,
                stderr=nowhere if detach else None,
                start_new_session=True,
            )
        # Until the job reports, the attempt counts as live only while this process is.
        while not attempt.read("status"):
            if self._job.poll() is not None and not attempt.read("status"):
                raise RunnerError(f"The job ended with code {self._job.returncode} before it could report.")
            time.sleep(0.02)

    def interrupt(self, attempt: Attempt) -> None:
        self._job.terminate()

    def _command(self, attempt: Attempt) -> list[str]:
        return module_command("runner.launch.job", attempt.run_folder.uri, str(attempt.number))
