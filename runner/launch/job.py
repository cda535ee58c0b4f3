"""The supervisor, which every launcher starts: python -m runner.launch.job RUN ATTEMPT.

It sees to the earlier stages, starts and restarts the workers, keeps the attempt's heartbeat and log, and exits
with the run's code. Apart from the run store it needs nothing from the machine that submitted it.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
import traceback
from typing import Any

from runner.errors import Exit, RunnerError
from runner.launch import inputs
from runner.launch.workers import run_workers
from runner.manifest.runspec import RunSpec
from runner.manifest.schema import looks_secret
from runner.processes import StopFlag, die_with_parent, repeating
from runner.runs.attempt import Attempt, Health, State
from runner.runs.journal import Journal
from runner.runs.run import Run, RunIsLive
from runner.runs.store import Store, slug
from runner.storage import Location

HEARTBEAT_SECONDS = 5

_STATES: dict[int, State] = {Exit.FINISHED: "finished", Exit.STOPPED: "stopped"}


class Stopped(RunnerError):
    exit_code = Exit.STOPPED


class Supervisor:
    def __init__(self, attempt: Attempt, stop: StopFlag) -> None:
        self._attempt, self._stop, self._spec = attempt, stop, attempt.spec
        self._run, self._store = Run(attempt.run_folder), Store(attempt.run_folder.parent.uri)
        self._log = Journal(attempt.folder / "logs", ".log")
        self._health, self._reported_at, self._reporting = Health("pending"), 0.0, threading.Lock()
        named = self._spec.manifest.launch.secrets
        # A very short value of a variable that merely looks secret would blank out ordinary words and numbers.
        self._secrets = [v for k, v in os.environ.items() if (v and k in named) or (len(v) >= 8 and looks_secret(k))]

    def supervise(self) -> Health:
        self._report(self._health)
        with repeating(self._tick, 0.2 if self._run.folder.is_local else 1):
            try:
                self._record_inputs()
                code, message = self._train()
            except RunnerError as error:
                code, message = error.exit_code, str(error)
                self._say(message)
            except Exception as error:
                code, message = Exit.FAILED, f"{type(error).__name__}: {error}"
                self._say(f"{message}\n{traceback.format_exc()}")
        health = Health(_STATES.get(code, "failed"), self._redacted(message), code)
        # Writing to a run that was removed meanwhile would bring its folder back.
        if self._attempt.exists():
            self._log.flush()
            self._report(health)
        return health

    def _train(self) -> tuple[int, str]:
        restarts = self._spec.manifest.launch.max_restarts
        for restart in itertools.count(1):
            if self._stop.requested:
                return Exit.STOPPED, ""
            self._report(Health("running"))
            outcome = run_workers(self._attempt, self._stop, self._say)
            self._say("\n".join(filter(None, (outcome.cause, outcome.traceback))))
            if not outcome.retry or restart > restarts or self._stop.requested:
                break
            self._say(f"Starting the workers again from the last checkpoint (restart {restart} of {restarts}).")
        return outcome.exit_code, outcome.cause

    def _record_inputs(self) -> None:
        manifest = self._spec.manifest
        data = inputs.describe_data(manifest, self._store.cache)
        if self._run.checkpoints.committed():
            inputs.record_continued(self._attempt, self._run, data)
            return
        parent: dict[str, Any] | None
        if self._spec.parent:
            parent = inputs.describe_run(self._finished_stage(self._spec.parent), manifest)
        else:
            parent = inputs.describe_source(manifest, self._store)
        inputs.record_first(self._attempt, data, parent, inputs.stage_key(self._spec, self._store, data))

    def _finished_stage(self, spec: RunSpec) -> Run:
        """Reuse a finished run of this stage, await a live one, resume an unfinished one, or start one."""
        name = spec.manifest.name
        key = inputs.stage_key(spec, self._store, inputs.describe_data(spec.manifest, self._store.cache))
        while not self._stop.requested:
            run = self._store.run_of_stage(key, f"{slug(name)}-{key[:8]}")
            latest = run.latest() if run.attempts() else None
            if latest and latest.health().state == "finished":
                self._say(f"Reusing the finished run {run.id} for the stage {name}.")
                return run
            if latest and latest.health().live:
                self._say(f"Waiting for {run.id}, which is training the stage {name}.")
                self._await(run, latest)
                continue
            try:
                attempt = run.start_after(latest, spec)
            except RunIsLive:
                continue
            self._say(f"{'Resuming' if latest else 'Starting'} the earlier stage {name}, as the run {run.id}.")
            self._report(Health("pending", f"Waiting for the stage {name}.", earlier_stage=run.id))
            health = Supervisor(attempt, self._stop).supervise()
            if health.state == "finished":
                return run
            if health.state == "failed":
                error = RunnerError(f"The earlier stage {run.id} failed. {health.message}")
                error.exit_code = Exit(health.exit_code or Exit.FAILED)
                raise error
            break
        raise Stopped(f"Stopped before the stage {name} had finished.")

    def _await(self, run: Run, attempt: Attempt) -> None:
        self._report(Health("pending", f"Waiting for the run {run.id}.", earlier_stage=run.id))
        while attempt.health().live and not self._stop.requested:
            time.sleep(0.5)
        # `runner stop` holds: do not take over a stage that someone stopped on purpose.
        if attempt.stop_requested() and attempt.health().state != "finished":
            self._stop.request()

    def _tick(self) -> None:
        if self._attempt.stop_requested() or not self._attempt.owns_run():
            self._stop.request()
        if self._attempt.exists():
            if time.monotonic() - self._reported_at >= HEARTBEAT_SECONDS:
                self._report()
            self._log.flush()

    def _report(self, health: Health | None = None) -> None:
        with self._reporting:
            self._health, self._reported_at = health or self._health, time.monotonic()
            if health:
                self._log.flush()
            self._attempt.report(self._health)

    def _say(self, text: str) -> None:
        if text:
            self._log.append(self._redacted(text))

    def _redacted(self, text: str) -> str:
        for secret in self._secrets:
            for line in filter(str.strip, secret.splitlines()):
                text = text.replace(line, "[secret]")
        return text


def main(run: str, attempt: str) -> int:
    stop = StopFlag().listen()
    die_with_parent()
    return Supervisor(Attempt(Location.of(run), int(attempt)), stop).supervise().exit_code or 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
