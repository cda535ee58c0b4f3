"""Forwards an attempt's metrics and samples from the run store to the trackers."""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections.abc import Callable

from runner.plugin import TrackedSample, Tracker
from runner.plugin.config import registry
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import step_folder, step_of
from runner.runs.journal import JournalReader
from runner.runs.metrics import START_MARK
from runner.runs.run import Run, sample_index

POLL_SECONDS = 5
CLOSING_SECONDS = 20


class Relay:
    """Polls the run store on one thread per tracker, so that a slow or failing tracker never blocks training.

    `say` writes a line to the run's log.
    """

    def __init__(self, attempt: Attempt, say: Callable[[str], None]) -> None:
        self._attempt, self._log, self._ended, self._state = attempt, say, threading.Event(), ""
        names = dict.fromkeys(attempt.spec.manifest.log.trackers)
        self._threads = {name: threading.Thread(target=self._follow, args=(name,), daemon=True) for name in names}
        for thread in self._threads.values():
            thread.start()

    def close(self, state: str) -> None:
        """Send the remaining data and the run's final state, waiting at most `CLOSING_SECONDS` for the trackers."""
        self._state, deadline = state, time.monotonic() + CLOSING_SECONDS
        self._ended.set()
        for name, thread in self._threads.items():
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                self._log(
                    f"The tracker {name} is not responding, and may lack the last steps. "
                    "`runner metrics` prints all of them."
                )

    def _follow(self, name: str) -> None:
        """Feed one tracker until the relay is closed, retrying errors with exponential backoff."""
        attempt, reader = self._attempt, JournalReader(self._attempt.folder / "metrics")
        run = Run(attempt.run_folder)
        tracker: Tracker | None = None
        pending: list[dict[str, float | None]] = []
        first_unsent = 0
        pause, warned, last = POLL_SECONDS, False, False
        while not last:
            last = self._ended.wait(pause)
            try:
                sampled = attempt.read("progress").get("sampled", -1)
                # The empty batch retries what is pending. Nothing more is read until that has been sent.
                for lines in itertools.chain([[]], reader.new_batches()):
                    pending += map(json.loads, lines)
                    first_unsent = max([first_unsent, *(int(r[START_MARK] or 0) for r in pending if START_MARK in r)])
                    if pending:
                        tracker = tracker or registry.lookup("tracker", name)(run, attempt.spec.manifest)
                        _send(tracker, pending)
                        tracker.flush()
                if tracker:
                    for step in _sampled_steps(run, first_unsent, sampled):
                        tracker.log_samples(step, _samples_at(run, step))
                        first_unsent = step + 1
                    tracker.close(self._state) if last else tracker.flush()
                pause = POLL_SECONDS
            except Exception as error:
                if not warned:
                    reason = f"{type(error).__name__}: {str(error).strip()[:300]}"
                    self._log(f"The tracker {name} failed. It will be retried while the run continues. {reason}")
                pause, warned = min(2 * pause, 300), True


def _sampled_steps(run: Run, first: int, last: int) -> list[int]:
    """Return the steps from `first` to `last`, inclusive, that have samples."""
    names = run.samples.names() if first <= last else []
    return [step for step in map(step_of, names) if step is not None and first <= step <= last]


def _samples_at(run: Run, step: int) -> list[TrackedSample]:
    folder = run.samples / step_folder(step)
    return [
        TrackedSample(each["file"], each["prompt"], (folder / each["file"]).read()) for each in sample_index(folder)
    ]


def _send(tracker: Tracker, records: list[dict[str, float | None]]) -> None:
    """Send `records` in order and remove them from the list. After an error, the unsent ones remain in it."""
    sent = 0
    try:
        for record in records:
            metrics = {key: value for key, value in record.items() if value is not None}
            if START_MARK in metrics:
                tracker.restart(int(metrics[START_MARK]))
            else:
                tracker.log(int(metrics.pop("step")), metrics)
            sent += 1
    finally:
        del records[:sent]
