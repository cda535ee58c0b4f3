"""The Slurm launcher: one task per node, in the Python environment that submits the job."""

from __future__ import annotations

import math
import os
import shlex
import subprocess

from runner.errors import Exit, UserError
from runner.launch.commands import module_command
from runner.launch.config import Slurm
from runner.launch.containers import stop_seconds
from runner.launch.docker import Unreachable
from runner.plugin import Image, Job, JobHandle, JobState
from runner.plugin.config.launch import size_in_bytes
from runner.plugin.config.script import ScriptManifest
from runner.processes import PARENT_VARIABLE

_END_STATES = {
    "COMPLETED": "",
    "FAILED": "Its Slurm job failed.",
    "CANCELLED": "Its Slurm job was cancelled.",
    "TIMEOUT": "Its Slurm job ran out of time before it had saved: raise launch.grace_seconds.",
    "OUT_OF_MEMORY": "Its Slurm job ran out of memory: raise resources.memory.",
    "NODE_FAIL": "A node of its Slurm job failed.",
    "BOOT_FAIL": "A node of its Slurm job did not boot.",
    "PREEMPTED": "Its Slurm job was preempted.",
    "DEADLINE": "Its Slurm job missed its deadline.",
}


def slurm(*command: str, stdin: str = "") -> str:
    """Run a Slurm command, and return its stdout."""
    # Filters that the user has set for their own squeue would hide the job.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_", PARENT_VARIABLE))}
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment, timeout=120)
    except FileNotFoundError:
        raise Unreachable(f"Slurm is not installed: there is no {command[0]} command on the PATH.") from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"Slurm does not answer {command[0]}.") from None
    if done.returncode:
        detail = " ".join(line.rpartition("error: ")[2].strip() for line in done.stderr.splitlines()[-3:]).rstrip(".")
        raise (UserError if command[0] == "sbatch" else Unreachable)(f"Slurm's {command[0]} failed: {detail}.")
    return done.stdout.strip()


class SlurmLauncher:
    """Submits a batch script that starts the agent with srun, and requeues itself if the run saves on a signal."""

    def __init__(self, spec: Slurm) -> None:
        self._spec = spec

    def check(self, job: Job) -> list[str]:
        # Slurm may send its signal up to a minute early.
        if (minutes := self._spec.minutes) and 60 * minutes <= stop_seconds(job) + 60:
            raise UserError(
                f"launch.slurm.minutes: found {minutes}, which leaves no time to run before the {stop_seconds(job)} "
                "seconds for stopping. Raise it, or lower launch.grace_seconds or script.upload_seconds."
            )
        return []

    def nodes_alone_see(self, uri: str) -> bool:
        return False

    def render(self, job: Job, kept: Image | None) -> str:
        return f"{shlex.join(['sbatch', *self._options(job)])} <<'SCRIPT'\n{self._script(job)}SCRIPT"

    def prepare(self, job: Job, kept: Image | None) -> tuple[JobHandle, Image | None]:
        slurm("sbatch", "--test-only", *self._options(job), stdin=self._script(job))
        return {"cluster": _cluster(), "output": _output(job)}, None

    def submit(self, job: Job, handle: JobHandle, image: Image | None, *, detach: bool) -> None:
        slurm("sbatch", *self._options(job), stdin=self._script(job))

    def interrupt(self) -> bool:
        return False

    def inspect(self, handle: JobHandle) -> JobState | None:
        if not (found := self._queue(handle)):
            return JobState(False, "Slurm no longer knows its job.", exists=False)
        number, state, reason = found[0].split(maxsplit=2)
        if state not in _END_STATES:
            return JobState(True, f"Slurm job {number} is queued ({reason})." if state == "PENDING" else "")
        output = f" Its output is in {handle['output']}." if state == "FAILED" and handle["output"] else ""
        return JobState(False, _END_STATES[state] + output)

    def release(self, handle: JobHandle) -> None:
        """Do nothing: Slurm frees the nodes when the job ends."""

    def remove(self, handle: JobHandle) -> None:
        if live := [line.split()[0] for line in self._queue(handle) if line.split()[1] not in _END_STATES]:
            slurm("scancel", *live)

    def _queue(self, handle: JobHandle) -> list[str]:
        if _cluster() != handle["cluster"]:
            raise Unreachable(f'The run\'s job is in the Slurm cluster "{handle["cluster"]}".')
        listing = ("--noheader", "--all", "--states=all", f"--name={handle['id']}", "--format=%i %T %r")
        return slurm("squeue", *listing).splitlines()

    def _options(self, job: Job) -> list[str]:
        spec, resources, output = self._spec, job.manifest.resources, _output(job)
        options = {
            "job-name": job.name,
            "nodes": job.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": _cpus(job),
            "gpus-per-node": resources.gpu_count(job.manifest),
            "mem": resources.memory and f"{size_in_bytes(resources.memory) >> 20}M",
            "time": spec.minutes,
            "partition": spec.partition,
            "account": spec.account,
            "qos": spec.qos,
            # Without the "B:" prefix, the signal goes to the tasks and not to the batch script.
            "signal": f"TERM@{stop_seconds(job)}",
            # If a file name contains a backslash, Slurm does not expand % in it, and drops single backslashes.
            "output": output and (output.replace("\\", "\\\\") if "\\" in output else output.replace("%", "%%")),
            "open-mode": "append",
            "export": "ALL",
        }
        return [*(f"--{key}={value}" for key, value in options.items() if value), "--requeue", *spec.options]

    def _script(self, job: Job) -> str:
        srun = ["srun", f"--cpus-per-task={_cpus(job)}", "--kill-on-bad-exit=0", "--wait=0"]
        return f"""#!/bin/sh
export RUNNER_MASTER_ADDR="$(hostname)" RUNNER_REPLACED=1 RUNNER_CPUS={_cpus(job)}
{shlex.join([*srun, *module_command("runner.launch.job", *job.arguments)])}
code=$?
# {Exit.STOPPED:d} means that the nodes saved on a signal. Requeue, unless the job was canceled.
if [ $code = {Exit.STOPPED:d} ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {self._spec.max_requeues} ] &&
  [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
"""


def _cluster() -> str:
    settings = (line.partition("=") for line in slurm("scontrol", "show", "config").splitlines())
    return next((value.strip() for key, _, value in settings if key.strip() == "ClusterName"), "")


def _output(job: Job) -> str | None:
    """Return the path for Slurm's log. None with a remote store, which leaves Slurm's default."""
    return (job.attempt.folder / "slurm.log").uri if job.attempt.folder.is_local else None


def _cpus(job: Job) -> int:
    default = max(
        stage.parallel.processes_per_node * (1 if isinstance(stage, ScriptManifest) else 1 + stage.data.workers)
        for stage in job.stages
    )
    return math.ceil(job.manifest.resources.cpus or default)
