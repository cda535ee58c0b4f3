"""The agent on node 0. It trains any earlier stages, starts and restarts the workers, and writes the heartbeat."""

from __future__ import annotations

import threading
import time
import traceback
from dataclasses import replace
from typing import Any

from runner.agent.node import Node, NodeLog
from runner.agent.rendezvous import Round
from runner.agent.script.program import open_output
from runner.errors import Exit, RunnerError
from runner.launch import inputs
from runner.launch.adapter_settings import completed_from_file
from runner.launch.overview import summarize
from runner.manifest.changes import with_kept_settings
from runner.manifest.runspec import RunSpec
from runner.processes import StopFlag, repeating
from runner.runs.advice import divergence_advice
from runner.runs.attempt import HEARTBEAT_SECONDS, Attempt, Health, State
from runner.runs.run import Run, RunIsLive
from runner.runs.store import Store
from runner.storage import slug
from runner.trackers.relay import Relay

_STATES: dict[int, State] = {Exit.FINISHED: "finished", Exit.STOPPED: "stopped"}
_RESERVE_BYTES = 512 << 10
"""Disk space held during the run and freed at its end, so that the final status can be written on a full disk."""


class Stopped(RunnerError):
    """The run was stopped while it was waiting for an earlier stage."""

    exit_code = Exit.STOPPED


class Supervisor:
    """Runs one attempt to its end, and reports its state to the run store."""

    def __init__(
        self, attempt: Attempt, stop: StopFlag, node: Node, *, restarts: int = 0, job: Attempt | None = None
    ) -> None:
        """When `attempt` is an earlier stage, `job` is the submitted attempt whose nodes train it."""
        self._attempt, self._job, self._stop, self._node = attempt, job or attempt, stop, node
        self._spec, self._restarts = attempt.spec, restarts
        self._run, self._store = Run(attempt.run_folder), Store(attempt.run_folder.parent.uri)
        self._reserve = attempt.folder / "reserve"
        self._log = NodeLog(attempt.log_folder(0), self._job.spec)
        self._restart: Health | None = None
        self._needs_summary = not attempt.folder.is_local
        self._health, self._reported_at, self._report_lock = Health("pending"), 0.0, threading.Lock()

    def supervise(self) -> Health:
        """Run the attempt, and return its final state. Errors are logged and reported in that state, not raised.

        The state is "pending" if the next attempt should follow: after an eviction, or to restart a script.
        """
        self._tick()
        with repeating(self._tick, 0.2 if self._run.folder.is_local else 0.5):
            trackers = None if self._spec.script else Relay(self._attempt, self._log.say)
            try:
                if self._reserve.is_local:
                    self._reserve.write(bytes(_RESERVE_BYTES))
                code, message = self._run_script() if self._spec.script else self._train()
            except RunnerError as error:
                code, message = error.exit_code, str(error)
                self._log.say(message)
            except OSError as error:
                code, message = Exit.FAILED, str(error)
                self._log.say(message)
            except Exception as error:
                code, message = Exit.FAILED, f"{type(error).__name__}: {error}"
                self._log.say(f"{message}\n{traceback.format_exc()}")
            if self._reserve.is_local:
                self._reserve.remove()
            if trackers:
                trackers.close(_STATES.get(code, "failed"))
        health = self._restart or Health(_STATES.get(code, "failed"), self._log.redacted(message), code)
        if self._is_evicted() and health.state != "finished":
            health = Health("pending", "Node 0 was told to stop, and waits to be replaced.", interrupted=True)
            self._log.say(health.message)
        # Writing to a run that was removed meanwhile would recreate its folder.
        if self._attempt.exists():
            self._report(health)
            if not health.live:
                summarize(self._attempt)
        return health

    def _is_evicted(self) -> bool:
        """Return whether the stop signal came from a scheduler that will replace this node, and not from the user."""
        return (
            self._node.replaced
            and self._stop.signalled
            and self._job is self._attempt
            and not self._job.stop_requested()
        )

    def _train(self) -> tuple[int, str]:
        """Run rounds until one ends the attempt. Return the exit code and the message."""
        self._record_inputs()
        allowed = self._job.spec.manifest.launch.restarts
        while not self._stop.requested:
            outcome = Round(self._job, self._attempt, self._node, self._stop).run(self._log.say, self._report_round)
            self._log.say("\n".join(filter(None, (outcome.cause, outcome.traceback))))
            if outcome.exit_code == Exit.STOPPED and self._node.replaced and not self._stop.requested:
                self._log.say("A node was told to stop. The run continues once it has been replaced.")
            elif outcome.retry and self._restarts < allowed and not self._stop.requested:
                self._restarts += 1
                self._log.say(
                    f"Restarting the workers from the last checkpoint (restart {self._restarts} of {allowed})."
                )
            else:
                return outcome.exit_code, self._with_advice(outcome.cause)
        return Exit.STOPPED, ""

    def _run_script(self) -> tuple[int, str]:
        """Run the script once. Each restart is a new attempt, so that the script can tell its starts apart."""
        open_output(self._attempt)
        if self._stop.requested:
            return Exit.STOPPED, ""
        outcome = Round(self._job, self._attempt, self._node, self._stop).run(self._log.say, self._report_round)
        self._log.say(outcome.cause)
        allowed = self._spec.manifest.launch.restarts
        if outcome.exit_code == Exit.STOPPED and self._node.replaced and not self._stop.requested:
            self._log.say("A node was told to stop. The script starts again once it has been replaced.")
            self._restart = Health("pending", "A node was told to stop.", interrupted=True)
        elif outcome.retry and self._restarts < allowed and not self._stop.requested:
            self._log.say(f"Restarting the script on its output folder (restart {self._restarts + 1} of {allowed}).")
            self._restart = Health("pending", self._log.redacted(outcome.cause))
        return outcome.exit_code, outcome.cause

    def _with_advice(self, cause: str) -> str:
        """Append advice on a divergence. It names checkpoints, which are known only after all ranks have exited."""
        advice = (
            divergence_advice(self._run, self._run.status()["blow_ups"]) if cause and self._attempt.exists() else []
        )
        self._log.say("\n".join(advice))
        return "\n".join([cause, *advice])

    def _record_inputs(self) -> None:
        """Index the data, obtain the parent (training it first if it is a stage), and record both in the attempt."""
        manifest = self._spec.manifest
        data = inputs.index_data(manifest, self._store.cache)
        if self._run.checkpoints.committed():
            allowed = self._attempt.record["allow_change"]
            self._log.say(
                "\n".join(inputs.check_data_changes(self._run, manifest, data, self._store.cache, allowed=allowed))
            )
            inputs.record_resumed_inputs(self._attempt, self._run, data)
            return
        if self._spec.stages()[0].open_lora_keys:
            self._spec, notes = completed_from_file(self._spec)
            self._attempt.complete_spec(self._spec)
            self._log.say("\n".join(notes))
        parent: dict[str, Any] | None
        if self._spec.parent:
            parent = inputs.describe_parent_run(self._finished_stage(self._spec.parent), manifest)
        else:
            parent = inputs.describe_init_source(manifest, self._store)
        inputs.record_initial_inputs(self._attempt, data, parent, inputs.stage_key(self._spec, self._store, data))

    def _finished_stage(self, spec: RunSpec) -> Run:
        """Return a finished run of this stage: reuse one, wait for a live one, resume one, or start a new one."""
        name = spec.manifest.name
        key = inputs.stage_key(spec, self._store, inputs.index_data(spec.manifest, self._store.cache))
        while not self._stop.requested:
            run = self._store.run_of_stage(key, f"{slug(name)}-{key[:8]}")
            latest = run.latest() if run.attempts() else None
            if latest and latest.health().state == "finished":
                self._log.say(f"Reusing the finished run {run.id} for the stage {name}.")
                return run
            if latest and latest.health().live:
                self._log.say(f"Waiting for {run.id}, which is training the stage {name}.")
                self._wait_for_stage(run, latest)
                continue
            if latest:
                kept = with_kept_settings(spec.manifest, latest.spec.manifest, unless_stated=False)
                spec = replace(spec, manifest=kept)
            try:
                attempt = run.start_after(latest, spec, image=self._job.record["image"])
            except RunIsLive:
                continue
            self._log.say(f"{'Resuming' if latest else 'Starting'} the earlier stage {name}, as the run {run.id}.")
            self._report(Health("pending", f"Waiting for the stage {name}.", earlier_stage=run.id))
            health = Supervisor(attempt, self._stop, self._node, job=self._job).supervise()
            if health.state == "finished":
                return run
            if health.state == "failed":
                error = RunnerError(f"The earlier stage {run.id} failed. {health.message}")
                error.exit_code = Exit(health.exit_code or Exit.FAILED)
                raise error
            break
        raise Stopped(f"Stopped before the stage {name} had finished.")

    def _wait_for_stage(self, run: Run, attempt: Attempt) -> None:
        self._report(Health("pending", f"Waiting for the run {run.id}.", earlier_stage=run.id))
        while attempt.health().live and not self._stop.requested:
            time.sleep(0.5)
        # Respect `runner stop`: do not resume a stage that a user stopped on purpose.
        if attempt.stop_requested() and attempt.health().state != "finished":
            self._stop.request()

    def _tick(self) -> None:
        """Check for a stop request or a takeover, write the heartbeat, and flush the log. Runs in a thread."""
        if self._attempt.stop_requested() or not self._attempt.owns_run():
            self._stop.request()
        if self._attempt.exists():
            if time.monotonic() - self._reported_at >= HEARTBEAT_SECONDS:
                self._report()
                self._summarize_once_training()
            self._log.flush_if_due()

    def _summarize_once_training(self) -> None:
        """Write the run's summary once its first progress shows that the files of its start are complete."""
        if self._needs_summary and self._health.state == "running" and self._attempt.read("progress"):
            self._needs_summary = False
            summarize(self._attempt)

    def _report_round(self, waiting_for: str | None) -> None:
        if (health := Health("pending", waiting_for) if waiting_for else Health("running")) != self._health:
            self._report(health)

    def _report(self, health: Health | None = None) -> None:
        with self._report_lock:
            self._health, self._reported_at = health or self._health, time.monotonic()
            if health:
                self._log.flush()
            self._attempt.report(replace(self._health, restarts=self._restarts))
