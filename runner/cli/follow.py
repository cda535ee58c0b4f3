"""Live output of a run: its log and, on a terminal, a progress bar that replaces the per-step lines."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

from runner.errors import Exit
from runner.launch.observe import clean_up, health_of, poll_seconds, status_of
from runner.manifest.layers import display_path
from runner.processes import StopFlag
from runner.runs.advice import divergence_advice
from runner.runs.attempt import Attempt
from runner.runs.journal import LogReader
from runner.runs.progress import STEP_LINE, metrics_text
from runner.runs.run import Run, sample_index
from runner.storage import Location

_MAX_NAME_COLUMNS, _MIN_BAR_COLUMNS, _MAX_BAR_COLUMNS = 20, 8, 40


class _PlainDisplay:
    """Prints log lines unchanged, and shows no progress bar."""

    def line(self, text: str) -> None:
        # A failure to print must not end the run before it has saved a checkpoint.
        with contextlib.suppress(OSError):
            print(text, flush=True)

    def progress(self, attempt: Attempt) -> None:
        pass

    def close(self) -> None:
        pass


class _ProgressDisplay(_PlainDisplay):
    """Shows one progress bar per attempt, below the log lines."""

    def __init__(self) -> None:
        from rich.live import Live

        self._live, self._rows = Live(auto_refresh=False), dict[str, Any]()
        self._live.start()

    def line(self, text: str) -> None:
        if not STEP_LINE.match(text):
            with contextlib.suppress(OSError):
                self._live.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def progress(self, attempt: Attempt) -> None:
        from rich.console import Group

        if progress := attempt.read("progress"):
            name = attempt.record["spec"]["manifest"]["name"]
            self._rows[attempt.folder.uri] = progress_row(name, progress, self._live.console.width)
            with contextlib.suppress(OSError):
                self._live.update(Group(*self._rows.values()), refresh=True)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()


def progress_row(name: str, progress: dict[str, Any], width: int) -> Any:
    """Return a one-line `rich` renderable with the run's name, progress bar, step count and metrics.

    The step count is never truncated. In a narrow terminal the bar shrinks first, then the metrics, then the name.
    """
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    steps, label = f"{progress['step']}/{progress['steps']}", Text(name)
    label.truncate(_MAX_NAME_COLUMNS, overflow="ellipsis")
    available = width - len(steps) - 3
    if len(details := metrics_text(progress)) > available - label.cell_len - _MIN_BAR_COLUMNS:
        details = metrics_text(progress, brief=True)
    details = details[: max(0, available - 2)]
    label.truncate(max(1, available - len(details) - 1), overflow="ellipsis")
    bar_width = min(max(1, available - len(details) - label.cell_len), _MAX_BAR_COLUMNS)
    row = Table.grid(padding=(0, 1, 0, 0))
    row.add_row(label, ProgressBar(progress["steps"], progress["step"], width=bar_width), Text(steps), Text(details))
    return row


class _LogTail:
    """Follows an attempt's log, and the log of the earlier stage that the attempt is waiting for."""

    def __init__(self, attempt: Attempt, display: _PlainDisplay) -> None:
        self._attempt, self._display = attempt, display
        self._log = LogReader(attempt)
        self._earlier: _LogTail | None = None
        self._message = ""

    def show(self) -> bool:
        """Display any new output, and return False once the job has ended."""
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
            self._earlier = _LogTail(earlier, self._display)
        if superseded and (successor := Attempt(self._attempt.run_folder, self._attempt.number + 1)).exists():
            self._attempt, self._log = successor, LogReader(successor)
            return True
        return health.live


def follow(
    attempt: Attempt, *, bar: bool = True, stop: StopFlag | None = None, on_stop: Callable[[], None] | None = None
) -> None:
    """Display a run's output until it ends, switching to any later attempt that takes over.

    Once `stop` has been requested, `on_stop` is called on every poll.
    """
    display = _ProgressDisplay() if bar and sys.stdout.isatty() and not attempt.is_script else _PlainDisplay()
    tail, announced = _LogTail(attempt, display), False
    with contextlib.closing(display):
        while tail.show():
            if stop and stop.requested and on_stop:
                on_stop()
                if not announced:
                    workers = "the workers will finish the current step and save a checkpoint"
                    script = "the script gets SIGTERM, and launch.grace_seconds to save and exit"
                    display.line(f"Stopping: {script if attempt.is_script else workers}.")
                announced = True
            time.sleep(poll_seconds(attempt))


def report_outcome(run: Run) -> int:
    """Print how the run ended and what to do next, clean up its job, and return the exit code."""
    status = status_of(run)
    if note := clean_up(run.latest(), entirely=False):
        print(note, file=sys.stderr)
    if "script" in status:
        return _report_script_outcome(run, status)
    state, saved = status["state"], status["checkpoints"]
    where = f"at step {status['step']}{f', with {skipped_text(status)} skipped' if status['skipped_steps'] else ''}."
    for line in additional_advice(run, status):
        print(line, file=sys.stderr)
    if state == "finished":
        print(f"{run.id} finished {where}")
        if status["samples"]:
            files = [entry["file"] for entry in sample_index(Location(status["samples"]))]
            names = " ".join(files) if len(files) < 4 else f"{files[0]} ... {files[-1]}"
            print(f"Samples: {display_path(status['samples'])}/ ({names}; their prompts are in index.json)")
        return Exit.FINISHED
    resume_hint = f"Resume{f' from step {saved[-1]}' if saved else ''} with: {run.command('resume')}"
    if state == "stopped":
        print(f"{run.id} stopped {where} {resume_hint}")
        return Exit.STOPPED
    if divergence_advice(run, status["blow_ups"]):
        resume_hint = ""
    elif not saved:
        resume_hint = f"It has no checkpoint yet, so --set may change any setting. {resume_hint}"
    verb = "was lost" if state == "lost" else "failed"
    print(f"Error: {status['message']}\n{run.id} {verb} {where} {resume_hint}".rstrip(), file=sys.stderr)
    return status["exit_code"] or Exit.FAILED


def _report_script_outcome(run: Run, status: dict[str, Any]) -> int:
    state, output = status["state"], f"Output: {output_text(run)}"
    again = f"Exact resume is up to the script. Start it again on that folder with: {run.command('resume')}"
    if state == "finished":
        print(f"{run.id} finished.\n{output}")
        return Exit.FINISHED
    if state == "stopped":
        print(f"{run.id} stopped. {status['message']}".rstrip(), output, again, sep="\n")
        return Exit.STOPPED
    ended = f"{run.id} {'was lost' if state == 'lost' else 'failed'}."
    edited = "If you edit the script first, add --upgrade."
    print(f"Error: {status['message']}", ended, output, again, edited, sep="\n", file=sys.stderr)
    return status["exit_code"] or Exit.FAILED


def output_text(run: Run) -> str:
    """Say where a script run's output folder is, or how to get it."""
    if run.output.is_local:
        return display_path(run.output.uri)
    return f"in the run store. Get it with: {run.command('download', '--out', run.id)}"


def skipped_text(status: dict[str, Any]) -> str:
    """Format the number of skipped steps, as in "2 steps"."""
    return f"{status['skipped_steps']} step{'s' * (status['skipped_steps'] != 1)}"


def additional_advice(run: Run, status: dict[str, Any]) -> list[str]:
    """Return advice about a diverged loss, unless the run's status message already contains it."""
    if "script" in status:
        return []
    return [] if "Roll back to it" in status["message"] else divergence_advice(run, status["blow_ups"])
