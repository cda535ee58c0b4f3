"""Runs a node's workers once under torchrun: forwards their output, stops them, and determines how they ended."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from runner.agent.environment import worker_environment
from runner.agent.hangs import HangDetector
from runner.errors import Exit
from runner.launch.commands import RendezvousEndpoint, module_command, torchrun_command
from runner.processes import STOP_SIGNALS, StopFlag
from runner.runs.attempt import Attempt
from runner.runs.scratch import Outcome, Scratch

STRAGGLER_SECONDS = 5
"""After one rank fails, the others get this long to exit before they are killed. Under NCCL they never notice."""

CLEAN_EXITS = (Exit.FINISHED, Exit.STOPPED)
_STOP_SIGNAL_EXITS = {code for number in STOP_SIGNALS for code in (-number, 128 + number)}


def run_workers(
    attempt: Attempt, stop: StopFlag, say: Callable[[str], None], endpoint: RendezvousEndpoint, abort: StopFlag
) -> Outcome:
    """Run this node's workers until they have all exited, and return their outcome.

    `stop` asks the workers to save and exit. `abort` means that another node's workers have exited, so these cannot
    continue.
    """
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        return _Workers(attempt, Scratch(Path(folder)), say, endpoint).watch(stop, abort)


def start_torchrun(command: list[str], environment: dict[str, str]) -> subprocess.Popen[str]:
    """Start torchrun in a session of its own, with all its output on one text pipe."""
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )


class _Workers:
    """One torchrun process and its ranks. Constructing this starts them."""

    def __init__(
        self, attempt: Attempt, scratch: Scratch, say: Callable[[str], None], endpoint: RendezvousEndpoint
    ) -> None:
        self._manifest, self._scratch = attempt.spec.manifest, scratch
        self._oom_kills = oom_kills()
        self._killed: set[int] = set()
        self._grace_expired = self._killed_torchrun = False
        self._ranks: dict[int, psutil.Process | None] = {}
        self._hangs = HangDetector(scratch, self._manifest.parallel.timeout_minutes)
        self._hang: Outcome | None = None
        worker = module_command("runner.train.worker", attempt.run_folder.uri, str(attempt.number), str(scratch.folder))
        command = [*torchrun_command(self._manifest, str(scratch.folder), endpoint), *worker]
        self._torchrun = start_torchrun(command, worker_environment(self._manifest, endpoint))
        self._reader = threading.Thread(target=self._forward_output, args=(say,), daemon=True)
        self._reader.start()

    def watch(self, stop: StopFlag, abort: StopFlag) -> Outcome:
        """Poll until torchrun exits, killing the ranks on a hang, a peer's failure or an expired grace period."""
        grace = self._manifest.launch.grace_seconds
        stopped_at = ending_at = None
        while self._torchrun.poll() is None:
            now = time.monotonic()
            if stop.requested and stopped_at is None:
                stopped_at = now
                ending_at = ending_at or (None if self._ask_to_stop() else now)
            alive = self._alive_ranks()
            # On a clean exit the ranks leave together, after a barrier. So once one has exited, the rest should follow.
            if ending_at is None and (abort.requested or len(alive) < len(self._ranks)):
                ending_at = now
                if self._hangs.suspects_hang and self._manifest.parallel.nodes > 1:
                    self._hang = self._hangs.diagnose(alive)
            if ending_at is None and self._hangs.timed_out(alive):
                self._hang, ending_at = self._hangs.diagnose(alive), now
                self._dump_stack(alive[self._hang.rank])
                self._kill()
            self._grace_expired = self._grace_expired or (stopped_at is not None and now - stopped_at > grace)
            if self._grace_expired or (ending_at is not None and now - ending_at > self._straggler_timeout()):
                self._kill()
            time.sleep(0.2 if ending_at is None and alive else 0.05)
        self._reader.join(timeout=5)
        return self._outcome(stop.requested)

    def _straggler_timeout(self) -> float:
        return self._manifest.launch.grace_seconds if self._scratch.is_saving() else STRAGGLER_SECONDS

    def _dump_stack(self, rank: psutil.Process) -> None:
        with contextlib.suppress(psutil.Error):
            rank.send_signal(signal.SIGUSR1)
            time.sleep(0.5)

    def _kill(self) -> None:
        """Kill the ranks and their data loader processes, and then torchrun if it does not exit by itself."""
        loaders = []
        for rank in self._alive_ranks().values():
            with contextlib.suppress(psutil.Error):
                loaders += rank.children(recursive=True)
        self._killed |= self._signal_ranks(signal.SIGKILL)
        # A suspended loader would not notice that its rank has exited.
        for loader in loaders:
            with contextlib.suppress(psutil.Error):
                loader.kill()
        try:
            self._torchrun.wait(timeout=2)
        except subprocess.TimeoutExpired:
            # torchrun is waiting for other nodes, in its rendezvous or its exit barrier.
            self._torchrun.kill()
            self._torchrun.wait()
            self._killed_torchrun = True

    def _forward_output(self, say: Callable[[str], None]) -> None:
        for line in self._torchrun.stdout or ():
            # Hide DDP's advice to drop this flag: exact resume depends on it.
            if "find_unused_parameters=True was specified" not in line:
                say(line.rstrip("\n"))

    def _ask_to_stop(self) -> bool:
        """Send SIGTERM. Return False if some workers have not started yet, in which case there is nothing to save."""
        started = len(self._scratch.pids()) == self._manifest.parallel.processes_per_node
        if started:
            self._signal_ranks(signal.SIGTERM)
        else:
            self._torchrun.terminate()
        return started

    def _alive_ranks(self) -> dict[int, psutil.Process]:
        if len(self._ranks) < self._manifest.parallel.processes_per_node:
            for rank, pid in self._scratch.pids().items():
                if rank not in self._ranks:
                    self._ranks[rank] = None
                    with contextlib.suppress(psutil.Error):
                        self._ranks[rank] = psutil.Process(pid)
        alive = {}
        for rank, process in self._ranks.items():
            with contextlib.suppress(psutil.Error):
                if process and process.status() != psutil.STATUS_ZOMBIE:
                    alive[rank] = process
        return alive

    def _signal_ranks(self, number: int) -> set[int]:
        alive = self._alive_ranks()
        for process in alive.values():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        return set(alive)

    def _outcome(self, stop_requested: bool) -> Outcome:
        """Combine the ranks' reports and exit codes into one outcome that names the root cause."""
        outcomes, now = self._scratch.outcomes(), time.time()
        ended = sorted(outcomes.values(), key=lambda outcome: (outcome.echo, outcome.time))
        errors = [outcome for outcome in ended if outcome.exit_code not in CLEAN_EXITS]
        if len(outcomes) == self._manifest.parallel.processes_per_node and not errors:
            return ended[0]
        if self._hang and all(error.echo for error in errors):
            return self._hang
        if oom_kills() > self._oom_kills and -signal.SIGKILL in (
            *self._scratch.exit_codes().values(),
            self._torchrun.returncode,
        ):
            advice = "Raise resources.memory, or lower train.micro_batch or data.workers."
            return Outcome(0, Exit.FAILED, now, f"A worker ran out of memory and was killed. {advice}")
        # A rank that died without reporting is the root cause. The other ranks' errors follow from it.
        for rank, code in self._scratch.exit_codes().items():
            if rank not in outcomes and rank not in self._killed and code not in _STOP_SIGNAL_EXITS:
                return Outcome(rank, Exit.FAILED, now, f"Rank {rank} {describe_exit(code)}", retry=True)
        if self._grace_expired:
            grace = self._manifest.launch.grace_seconds
            return Outcome(0, Exit.FAILED, now, f"The workers did not stop within launch.grace_seconds = {grace}.")
        # During startup a signal kills a rank outright, which may break its peers' collectives. No work is lost.
        terminated = _STOP_SIGNAL_EXITS & {*self._scratch.exit_codes().values(), self._torchrun.returncode}
        explained = all(error.echo and self._manifest.parallel.nodes == 1 for error in errors)
        if (stop_requested or (terminated and explained)) and not any(error.unsaved for error in errors):
            return Outcome(0, Exit.STOPPED, now)
        if errors:
            return errors[0]
        if self._killed or self._killed_torchrun:
            return Outcome(
                0, Exit.FAILED, now, "The workers were killed because their peers had exited.", retry=True, echo=True
            )
        return Outcome(0, Exit.FAILED, now, f"torchrun {describe_exit(self._torchrun.returncode)}", retry=True)


def oom_kills() -> int:
    """Return how many processes the kernel's OOM killer has killed in this container."""
    for file in ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"):
        with contextlib.suppress(OSError, KeyError):
            return int(dict(line.split() for line in Path(file).read_text().splitlines())["oom_kill"])
    return 0


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"ended with code {code}. Its output is in the log."
    hint = " The kernel does that when memory runs out." if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}).{hint}"
