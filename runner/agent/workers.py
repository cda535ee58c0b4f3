"""One start of a node's workers under torchrun: pass on their output, stop them, and find out how they ended."""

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

from runner.agent.commands import RendezvousEndpoint, torchrun_command, worker_environment
from runner.agent.hangs import HangWatch
from runner.errors import Exit
from runner.launch.commands import module_command
from runner.processes import STOP_SIGNALS, StopFlag
from runner.runs.attempt import Attempt
from runner.runs.scratch import Outcome, Scratch

STRAGGLER_SECONDS = 5
"""After one rank fails, the others get this long to notice. Under NCCL they never do."""

ORDERLY = (Exit.FINISHED, Exit.STOPPED)
_TERMINATED = {code for number in STOP_SIGNALS for code in (-number, 128 + number)}


def run_workers(
    attempt: Attempt, stop: StopFlag, say: Callable[[str], None], meeting: RendezvousEndpoint, abort: StopFlag
) -> Outcome:
    """`stop` has the workers save. `abort` says that another node's have ended, so these can do no more."""
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        return _Workers(attempt, Scratch(Path(folder)), say, meeting).watch(stop, abort)


class _Workers:
    def __init__(
        self, attempt: Attempt, scratch: Scratch, say: Callable[[str], None], meeting: RendezvousEndpoint
    ) -> None:
        self._manifest, self._scratch = attempt.spec.manifest, scratch
        self._memory_kills = _memory_kills()
        self._killed: set[int] = set()
        self._overdue = self._gave_up = False
        self._ranks: dict[int, psutil.Process | None] = {}
        self._hangs = HangWatch(scratch, self._manifest.parallel.timeout_minutes)
        self._hang: Outcome | None = None
        worker = module_command("runner.train.worker", attempt.run_folder.uri, str(attempt.number), str(scratch.folder))
        self._torchrun = subprocess.Popen(
            [*torchrun_command(self._manifest, str(scratch.folder), meeting), *worker],
            env=worker_environment(self._manifest, meeting),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._pass_on_output, args=(say,), daemon=True)
        self._reader.start()

    def watch(self, stop: StopFlag, abort: StopFlag) -> Outcome:
        grace = self._manifest.launch.grace_seconds
        stopped_at = ending_at = None
        while self._torchrun.poll() is None:
            now = time.monotonic()
            if stop.requested and stopped_at is None:
                stopped_at = now
                ending_at = ending_at or (None if self._ask_to_stop() else now)
            living = self._living()
            # Ranks that end in order do so together, after a barrier. So once one has gone, all are about to.
            if ending_at is None and (abort.requested or len(living) < len(self._ranks)):
                ending_at = now
                if self._hangs.suspects and self._manifest.parallel.nodes > 1:
                    self._hang = self._hangs.verdict(living)
            if ending_at is None and self._hangs.look(living):
                self._hang, ending_at = self._hangs.verdict(living), now
                self._show_stack(living[self._hang.rank])
                self._end()
            self._overdue = self._overdue or (stopped_at is not None and now - stopped_at > grace)
            if self._overdue or (ending_at is not None and now - ending_at > self._patience()):
                self._end()
            time.sleep(0.2 if ending_at is None and living else 0.05)
        self._reader.join(timeout=5)
        return self._verdict(stop.requested)

    def _patience(self) -> float:
        return self._manifest.launch.grace_seconds if self._scratch.is_saving() else STRAGGLER_SECONDS

    def _show_stack(self, rank: psutil.Process) -> None:
        with contextlib.suppress(psutil.Error):
            rank.send_signal(signal.SIGUSR1)
            time.sleep(0.5)

    def _end(self) -> None:
        loaders = []
        for rank in self._living().values():
            with contextlib.suppress(psutil.Error):
                loaders += rank.children(recursive=True)
        self._killed |= self._signal_ranks(signal.SIGKILL)
        # One that is suspended would not notice that its rank has gone.
        for loader in loaders:
            with contextlib.suppress(psutil.Error):
                loader.kill()
        try:
            self._torchrun.wait(timeout=2)
        except subprocess.TimeoutExpired:
            # It is waiting for other nodes, at its start or its end.
            self._torchrun.kill()
            self._torchrun.wait()
            self._gave_up = True

    def _pass_on_output(self, say: Callable[[str], None]) -> None:
        for line in self._torchrun.stdout or ():
            # DDP advises dropping a flag that exact resume depends on.
            if "find_unused_parameters=True was specified" not in line:
                say(line.rstrip("\n"))

    def _ask_to_stop(self) -> bool:
        """False if the workers have not all started, and so have nothing to save."""
        started = len(self._scratch.pids()) == self._manifest.parallel.processes_per_node
        if started:
            self._signal_ranks(signal.SIGTERM)
        else:
            self._torchrun.terminate()
        return started

    def _living(self) -> dict[int, psutil.Process]:
        if len(self._ranks) < self._manifest.parallel.processes_per_node:
            for rank, pid in self._scratch.pids().items():
                if rank not in self._ranks:
                    self._ranks[rank] = None
                    with contextlib.suppress(psutil.Error):
                        self._ranks[rank] = psutil.Process(pid)
        living = {}
        for rank, process in self._ranks.items():
            with contextlib.suppress(psutil.Error):
                if process and process.status() != psutil.STATUS_ZOMBIE:
                    living[rank] = process
        return living

    def _signal_ranks(self, number: int) -> set[int]:
        living = self._living()
        for process in living.values():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        return set(living)

    def _verdict(self, stop_requested: bool) -> Outcome:
        outcomes, now = self._scratch.outcomes(), time.time()
        ended = sorted(outcomes.values(), key=lambda outcome: (outcome.echo, outcome.time))
        errors = [outcome for outcome in ended if outcome.exit_code not in ORDERLY]
        if len(outcomes) == self._manifest.parallel.processes_per_node and not errors:
            return ended[0]
        if self._hang and all(error.echo for error in errors):
            return self._hang
        if _memory_kills() > self._memory_kills and -signal.SIGKILL in (
            *self._scratch.exit_codes().values(),
            self._torchrun.returncode,
        ):
            advice = "Raise resources.memory, or lower train.micro_batch or data.workers."
            return Outcome(0, Exit.FAILED, now, f"A worker ran out of memory and was killed. {advice}")
        # A rank that died without a word is the cause, and the others' errors are its echo.
        for rank, code in self._scratch.exit_codes().items():
            if rank not in outcomes and rank not in self._killed and code not in _TERMINATED:
                return Outcome(rank, Exit.FAILED, now, f"Rank {rank} {_ending(code)}", retry=True)
        if self._overdue:
            grace = self._manifest.launch.grace_seconds
            return Outcome(0, Exit.FAILED, now, f"The workers did not stop within launch.grace_seconds = {grace}.")
        # During start-up a signal simply ends a rank, and may break its peers' collectives. Nothing is lost.
        terminated = _TERMINATED & {*self._scratch.exit_codes().values(), self._torchrun.returncode}
        explained = all(error.echo and self._manifest.parallel.nodes == 1 for error in errors)
        if (stop_requested or (terminated and explained)) and not any(error.unsaved for error in errors):
            return Outcome(0, Exit.STOPPED, now)
        if errors:
            return errors[0]
        if self._killed or self._gave_up:
            return Outcome(
                0, Exit.FAILED, now, "The workers were ended, as their peers had gone.", retry=True, echo=True
            )
        return Outcome(0, Exit.FAILED, now, f"torchrun {_ending(self._torchrun.returncode)}", retry=True)


def _memory_kills() -> int:
    """How many processes the kernel has killed in this container for lack of memory."""
    for file in ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"):
        with contextlib.suppress(OSError, KeyError):
            return int(dict(line.split() for line in Path(file).read_text().splitlines())["oom_kill"])
    return 0


def _ending(code: int) -> str:
    if code >= 0:
        return f"ended with code {code}. Its output is in the log."
    hint = " The kernel does that when memory runs out." if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}).{hint}"
