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

from runner.errors import Exit
from runner.launch.commands import module_command, torchrun_command, worker_environment
from runner.processes import StopFlag
from runner.runs.attempt import Attempt
from runner.runs.scratch import Outcome, Scratch

STRAGGLER_SECONDS = 5
"""After one rank fails, the others get this long to notice. Under NCCL they never do."""

_ORDERLY = (Exit.FINISHED, Exit.STOPPED)
_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)


def run_workers(attempt: Attempt, stop: StopFlag, say: Callable[[str], None]) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        return _Workers(attempt, Scratch(Path(folder)), say).watch(stop)


class _Workers:
    def __init__(self, attempt: Attempt, scratch: Scratch, say: Callable[[str], None]) -> None:
        self._manifest, self._scratch = attempt.spec.manifest, scratch
        self._killed: set[int] = set()
        self._overdue = False
        worker = module_command("runner.train.worker", attempt.run_folder.uri, str(attempt.number), str(scratch.folder))
        self._torchrun = subprocess.Popen(
            [*torchrun_command(self._manifest, str(scratch.folder)), *worker],
            env=worker_environment(self._manifest),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._pass_on_output, args=(say,), daemon=True)
        self._reader.start()

    def watch(self, stop: StopFlag) -> Outcome:
        grace = self._manifest.launch.grace_seconds
        stopped_at = failed_at = None
        while self._torchrun.poll() is None:
            now = time.monotonic()
            if stop.requested and stopped_at is None:
                stopped_at = now
                self._ask_to_stop()
            if failed_at is None and self._any_failed():
                failed_at = now
            self._overdue = self._overdue or (stopped_at is not None and now - stopped_at > grace)
            patience = grace if self._scratch.is_saving() else STRAGGLER_SECONDS
            if self._overdue or (failed_at is not None and now - failed_at > patience):
                self._killed |= self._signal_ranks(signal.SIGKILL)
            time.sleep(0.05)
        self._reader.join(timeout=5)
        return self._verdict(stop.requested)

    def _pass_on_output(self, say: Callable[[str], None]) -> None:
        for line in self._torchrun.stdout or ():
            say(line.rstrip("\n"))

    def _ask_to_stop(self) -> None:
        # Straight to the workers where they all exist: older torchruns give them only 30 seconds.
        if len(self._scratch.pids()) == self._manifest.parallel.processes_per_node:
            self._signal_ranks(signal.SIGTERM)
        else:
            self._torchrun.terminate()

    def _living(self) -> dict[int, psutil.Process]:
        living = {}
        for rank, pid in self._scratch.pids().items():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.ppid() == self._torchrun.pid and process.status() != psutil.STATUS_ZOMBIE:
                    living[rank] = process
        return living

    def _signal_ranks(self, number: int) -> set[int]:
        living = self._living()
        for process in living.values():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        return set(living)

    def _any_failed(self) -> bool:
        gone = self._scratch.pids().keys() - self._living().keys()
        outcomes = self._scratch.outcomes() if gone else {}
        return any(rank not in outcomes or outcomes[rank].exit_code not in _ORDERLY for rank in gone)

    def _verdict(self, stop_requested: bool) -> Outcome:
        outcomes, now = self._scratch.outcomes(), time.time()
        ended = sorted(outcomes.values(), key=lambda outcome: outcome.time)
        errors = [outcome for outcome in ended if outcome.exit_code not in _ORDERLY]
        if len(outcomes) == self._manifest.parallel.processes_per_node and not errors:
            return ended[0]
        # A rank that died without a word is the cause, and the others' errors are its echo.
        for rank, code in self._scratch.exit_codes().items():
            if rank not in outcomes and rank not in self._killed and code != -signal.SIGTERM:
                return Outcome(rank, Exit.FAILED, now, f"Rank {rank} {_ending(code)}", retry=True)
        if self._overdue:
            grace = self._manifest.launch.grace_seconds
            return Outcome(0, Exit.FAILED, now, f"The workers did not stop within launch.grace_seconds = {grace}.")
        # During start-up a signal simply ends a rank, and may break its peers' collectives. Nothing is lost.
        terminated = -signal.SIGTERM in self._scratch.exit_codes().values() or self._torchrun.returncode in _TERMINATED
        if (stop_requested or (terminated and not errors)) and not any(error.unsaved for error in errors):
            return Outcome(0, Exit.STOPPED, now)
        if errors:
            return errors[0]
        return Outcome(0, Exit.FAILED, now, f"torchrun {_ending(self._torchrun.returncode)}", retry=True)


def _ending(code: int) -> str:
    if code >= 0:
        return f"ended with code {code}. Its output is in the log."
    hint = " The kernel does that when memory runs out." if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}).{hint}"
