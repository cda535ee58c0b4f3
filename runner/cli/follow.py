"""Shows a run as it goes: its log, and on a terminal a progress bar in place of the step lines."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

from runner.errors import Exit
from runner.launch.observe import clean_up, health_of, poll_seconds, status_of
from runner.manifest.layers import shown
from runner.processes import StopFlag
from runner.runs.attempt import Attempt
from runner.runs.journal import LogReader
from runner.runs.progress import STEP_LINE, figures
from runner.runs.run import Run


class _PlainLines:
    def line(self, text: str) -> None:
        # A closed pipe or terminal must not end the run before it has saved.
        with contextlib.suppress(OSError):
            print(text, flush=True)

    def progress(self, attempt: Attempt) -> None:
        pass

    def close(self) -> None:
        pass


class _Bar(_PlainLines):
    def __init__(self) -> None:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        name, details = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[figures]}"))
        self._bar = Progress(name, BarColumn(), MofNCompleteColumn(), details, auto_refresh=False)
        self._tasks: dict[str, Any] = {}
        self._bar.start()

    def line(self, text: str) -> None:
        if not STEP_LINE.match(text):
            with contextlib.suppress(OSError):
                self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def progress(self, attempt: Attempt) -> None:
        if progress := attempt.read("progress"):
            if attempt.folder.uri not in self._tasks:
                name = attempt.record["spec"]["manifest"]["name"]
                self._tasks[attempt.folder.uri] = self._bar.add_task(name, figures="")
            task = self._tasks[attempt.folder.uri]
            self._bar.update(task, completed=progress["step"], total=progress["steps"], figures=figures(progress))
            with contextlib.suppress(OSError):
                self._bar.refresh()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._bar.stop()


class _Tail:
    """An attempt's output, with that of the earlier stage that it is waiting for."""

    def __init__(self, attempt: Attempt, display: _PlainLines) -> None:
        self._attempt, self._display = attempt, display
        self._log = LogReader(attempt)
        self._earlier: _Tail | None = None
        self._message = ""

    def show(self) -> bool:
        """Show what is new. False once the job has ended."""
        health = health_of(self._attempt)
        superseded = not self._attempt.owns_run()
        if self._earlier:
            self._earlier.show()
        for line in self._log.new_lines():
            self._display.line(line)
        self._display.progress(self._attempt)
        if health.live and health.message != self._message and not health.earlier_stage and not health.interrupted:
            self._message = health.message
            if health.message:
                self._display.line(f"Pending: {health.message}")

        earlier = health.earlier_stage and Run(self._attempt.run_folder.parent / health.earlier_stage).latest()
        if not earlier:
            self._earlier = None
        elif self._earlier is None or self._earlier._attempt.run_folder != earlier.run_folder:
            self._earlier = _Tail(earlier, self._display)
        if superseded and (successor := Attempt(self._attempt.run_folder, self._attempt.number + 1)).exists():
            self._attempt, self._log = successor, LogReader(successor)
            return True
        return health.live


def follow(
    attempt: Attempt, *, bar: bool = True, stop: StopFlag | None = None, on_stop: Callable[[], None] | None = None
) -> None:
    """Until the run ends, through any attempts that take over. Once `stop` is set, `on_stop` is called each turn."""
    display = _Bar() if bar and sys.stdout.isatty() else _PlainLines()
    tail, told = _Tail(attempt, display), False
    with contextlib.closing(display):
        while tail.show():
            if stop and stop.requested and on_stop:
                on_stop()
                if not told:
                    display.line("Stopping: the workers finish their step and save.")
                told = True
            time.sleep(poll_seconds(attempt))


def conclude(run: Run) -> int:
    """Say how the run ended. Gives the exit code."""
    status = status_of(run)
    if note := clean_up(run.latest(), entirely=False):
        print(note, file=sys.stderr)
    state, saved = status["state"], status["checkpoints"]
    if state == "finished":
        print(f"{run.id} finished at step {status['step']}.")
        if status["samples"]:
            files = [
                entry["file"] for entry in (run.samples / run.samples.names()[-1] / "index.json").read_json() or []
            ]
            names = " ".join(files) if len(files) < 4 else f"{files[0]} ... {files[-1]}"
            print(f"Samples: {shown(status['samples'])}/ ({names}; index.json gives their prompts)")
        return Exit.FINISHED
    way_on = f"Go on{f' from step {saved[-1]}' if saved else ''} with: runner resume {run.id}"
    if state == "stopped":
        print(f"{run.id} stopped at step {status['step']}. {way_on}")
        return Exit.STOPPED
    verb = "was lost" if state == "lost" else "failed"
    print(f"Error: {status['message']}\n{run.id} {verb} at step {status['step']}. {way_on}", file=sys.stderr)
    return status["exit_code"] or Exit.FAILED
