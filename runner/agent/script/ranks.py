"""Starts a script's ranks on this node under torchrun, and watches them until they have all exited."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from runner.agent.environment import worker_environment
from runner.agent.script import rank
from runner.agent.script.ending import Ending, Reason, combined, rank_outcome
from runner.agent.workers import describe_exit, oom_kills, start_torchrun
from runner.errors import Exit
from runner.launch.commands import RendezvousEndpoint, module_command, torchrun_command
from runner.plugin.config.script import ScriptManifest
from runner.processes import StopFlag
from runner.runs.scratch import Outcome, Scratch
from runner.storage import Location

FAILURE_SECONDS = 30
"""After a rank has failed, the others get this long between SIGTERM and SIGKILL, as under plain torchrun."""


class Ranks:
    """One torchrun process and its ranks. Constructing this starts them.

    There is no hang detection: a script need not report its progress, and one rank may work long after the others.
    """

    def __init__(
        self,
        manifest: ScriptManifest,
        command: dict[str, Any],
        scratch: Path,
        endpoint: RendezvousEndpoint,
        say: Callable[[str], None],
    ) -> None:
        self._manifest, self._scratch, self._oom_kills = manifest, scratch, oom_kills()
        self._reason: Reason | None = None
        Location.of(scratch / rank.COMMAND).write_json(command)
        environment = worker_environment(manifest, endpoint)
        if manifest.parallel.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        elif manifest.parallel.device == "cuda":
            Scratch(scratch).require_gpus(manifest.parallel.processes_per_node)
        wrapper = module_command(rank.__name__, str(scratch))
        self._torchrun = start_torchrun([*torchrun_command(manifest, str(scratch), endpoint), *wrapper], environment)
        self._reader = threading.Thread(target=self._forward_output, args=(say,), daemon=True)
        self._reader.start()

    def watch(self, stop: StopFlag, ending: Ending, owns_run: Callable[[], bool]) -> Outcome:
        """Wait for the ranks, ending them on a stop request or a failure, and return their outcome."""
        grace, ending_at = self._manifest.launch.grace_seconds, None
        while True:
            torchrun_code, reports = self._torchrun.poll(), self._reports()
            exits = {number: report for number, report in reports.items() if "code" in report}
            if len(exits) == self._manifest.parallel.processes_per_node:
                outcome = self._outcome(exits)
                break
            if stop.requested or any(report["terminated"] for report in exits.values()):
                ending.here = ending.here or ending.elsewhere or "stop"
            elif any(report["code"] for report in exits.values()):
                ending.here = ending.here or ending.elsewhere or "failure"
            if ending_at is None and (reason := ending.here or ending.elsewhere):
                self._reason, ending_at = reason, time.monotonic()
                # On SIGTERM a superseded script would save over the files of its successor.
                if not reports or not owns_run():
                    outcome = self._unstarted()
                    break
                (self._scratch / rank.TERMINATE).touch()
            if torchrun_code is not None:
                died = Outcome(0, Exit.FAILED, time.time(), f"torchrun {describe_exit(torchrun_code)}", retry=True)
                outcome = Scratch(self._scratch).outcomes().get(0) or (self._unstarted() if self._reason else died)
                break
            limit = grace if self._reason == "stop" or stop.requested else min(grace, FAILURE_SECONDS)
            if ending_at is not None and time.monotonic() - ending_at > limit:
                cause = f"The script did not exit within launch.grace_seconds = {grace} of SIGTERM, and was killed."
                late = Outcome(0, Exit.FAILED, time.time(), cause, retry=True, echo=self._reason == "failure")
                outcome = combined([self._outcome(exits), late]) if exits else late
                break
            time.sleep(0.1)
        if outcome.exit_code != Exit.FINISHED:
            ending.here = ending.here or ("stop" if outcome.exit_code == Exit.STOPPED else "failure")
        self._kill_scripts()
        return outcome

    @property
    def exited_cleanly(self) -> bool:
        """Whether every rank ended of its own accord and without an error, so that none was in the middle of a save."""
        codes = [report.get("code") for report in self._reports().values()]
        clean = (Exit.FINISHED, Exit.STOPPED) if self._reason == "stop" else (Exit.FINISHED,)
        return len(codes) == self._manifest.parallel.processes_per_node and all(code in clean for code in codes)

    def files_being_written(self) -> set[str]:
        """Return the paths that the script's processes have open for writing, where the system tells."""
        found: set[str] = set()
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                found |= {file.path for file in process.open_files() if getattr(file, "mode", "r") != "r"}
        return found

    def close(self) -> None:
        """Kill whatever is left, and wait for the last output."""
        self._kill_scripts()
        self._torchrun.kill()
        self._torchrun.wait()
        self._reader.join(timeout=5)

    def _reports(self) -> dict[int, dict[str, Any]]:
        files = self._scratch.glob("rank-*")
        return {int(file.name.removeprefix("rank-")): Location.of(file).read_json() for file in files}

    def _processes(self) -> list[psutil.Process]:
        """Return the ranks that are still running, and their descendants."""
        found = []
        for report in self._reports().values():
            with contextlib.suppress(psutil.Error):
                if "code" not in report:
                    found += [script := psutil.Process(report["pid"]), *script.children(recursive=True)]
        return found

    def _kill_scripts(self) -> None:
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _unstarted(self) -> Outcome:
        """Return the outcome for ranks that had no chance to handle SIGTERM."""
        self._torchrun.kill()
        if self._reason == "stop":
            return Outcome(0, Exit.STOPPED, time.time(), unsaved=True)
        return Outcome(0, Exit.FAILED, time.time(), "The script failed on another node.", retry=True, echo=True)

    def _outcome(self, exits: dict[int, dict[str, Any]]) -> Outcome:
        if oom_kills() > self._oom_kills and any(report["code"] == -signal.SIGKILL for report in exits.values()):
            return Outcome(0, Exit.FAILED, 0, "The script ran out of memory and was killed. Raise resources.memory.")
        # Slurm signals all of a job's processes, so a rank may have been terminated before this agent asked for it.
        if self._reason is None and any(report["terminated"] for report in exits.values()):
            self._reason = "stop"
        return combined(
            rank_outcome(number, report["code"], report["time"], self._reason if report["terminated"] else None)
            for number, report in exits.items()
        )

    def _forward_output(self, say: Callable[[str], None]) -> None:
        for line in self._torchrun.stdout or ():
            say(line.rstrip("\n"))
