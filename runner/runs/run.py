"""A run in the store: its attempts, checkpoints, metrics and status."""

from __future__ import annotations

import contextlib
import math
import os
import shlex
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

from runner.errors import UserError, listing
from runner.manifest.runspec import RunSpec
from runner.runs.attempt import CACHE, Attempt, Health
from runner.runs.best import Best
from runner.runs.checkpoints import Checkpoint, Checkpoints, CorruptCheckpoint
from runner.runs.divergence import last_before
from runner.runs.metrics import MetricLog, Record
from runner.storage import Location

T = TypeVar("T")

ROLLED_BACK = "rolled-back"
SUMMARY = "summary.json"
"""The file that speeds up listing a run in an object store. See `runner.runs.snapshot`."""
IDS = ".ids"
"""The store's folder that has an empty marker file for every run id that has ever existed."""
STORE_WAS_GIVEN = "RUNNER_RUNS_GIVEN"
"""An environment variable that is set when RUNNER_RUNS comes from `runner --runs` rather than the user's shell."""


def default_store() -> Location:
    """Return the store that is used without `--runs`: `$RUNNER_RUNS`, or else `./runs`."""
    return Location.of(os.environ.get("RUNNER_RUNS") or "runs")


def sample_index(folder: Location) -> list[dict[str, Any]]:
    """Return the file name and prompt of each sample in a folder, or nothing if the folder is incomplete."""
    return (folder / "index.json").read_json() or []


class RunIsLive(UserError):
    """Raised for an operation that is not allowed while an attempt is pending or running."""


class Run:
    """A run's folder in the store. Creating this object neither reads nor writes anything."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.id = folder, folder.name
        self.checkpoints = Checkpoints(folder)
        self.samples, self.evaluations = folder / "samples", folder / "evaluations"
        self.compiled = folder / "compiled"
        """The compile cache. See `runner.train.compile_cache`."""
        self.output = folder / "output"
        """A script's output folder. In an object store, read it through `runner.runs.script_output`."""
        is_rolled_back = folder.parent.name == ROLLED_BACK and folder.name.startswith("attempt-")
        self._store = folder.parent.parent.parent if is_rolled_back else folder.parent
        self.cache = self._store / CACHE

    @property
    def store_option(self) -> list[str]:
        """The `--runs` arguments that the user's next command needs to find this run, if any."""
        is_found = STORE_WAS_GIVEN not in os.environ and self._store == default_store()
        return [] if is_found else ["--runs", self._store.uri]

    @property
    def reference(self) -> str:
        """How a manifest refers to this run: by its id, or by its URI if the id alone would not find it."""
        return self.folder.uri if self.store_option or self.folder.parent != self._store else self.id

    def command(self, verb: str, *arguments: object) -> str:
        """Return a `runner` command line for this run, which the user can paste into a shell."""
        name = self.id if self.folder.parent == self._store else self.folder.uri
        return shlex.join(["runner", verb, name, *map(str, arguments), *self.store_option])

    def attempts(self) -> list[Attempt]:
        """Return the run's attempts, oldest first."""
        numbers = sorted(int(name) for name in (self.folder / "attempts").names() if name.isdecimal())
        attempts = [Attempt(self.folder, number) for number in numbers]
        # On a local disk, an attempt's folder appears shortly before its attempt.json.
        return attempts if not attempts or attempts[-1].exists() else attempts[:-1]

    def latest(self) -> Attempt:
        """Return the latest attempt, or raise `UserError` if the run does not exist."""
        if not (attempts := self.attempts()):
            raise UserError(f"There is no run at {self.folder}.")
        return attempts[-1]

    def last_written(self, name: str) -> dict[str, Any]:
        """Return `NAME.json` from the latest attempt that wrote it, or an empty dict."""
        return next(filter(None, (attempt.read(name) for attempt in reversed(self.attempts()))), {})

    def require_not_live(self, health: Health) -> None:
        """Raise `RunIsLive` if `health` is pending, running or suspended."""
        if health.suspended:
            raise RunIsLive(
                f"{self.id} may have unsaved steps. {health.message}\nOr save and stop it with: {self.command('stop')}"
            )
        if health.live:
            raise RunIsLive(f"{self.id} is {health.state}. Stop it first: {self.command('stop')}")

    def require_not_script(self, action: str) -> None:
        """Raise `UserError` if this is a script run. `action` is what needs a checkpoint, such as "runner fork"."""
        if self.latest().is_script:
            raise UserError(
                f"{action} needs one of runner's own checkpoints, but {self.id} is a script run. "
                f"Get the files that it wrote with: {self.command('download', '--out', self.id)}"
            )

    def attempt_after(self, previous: Attempt | None) -> Attempt:
        """Return the attempt that follows `previous`, without creating it."""
        return Attempt(self.folder, previous.number + 1 if previous else 1)

    def start_after(self, previous: Attempt | None, spec: RunSpec, **record: Any) -> Attempt:
        """Create the attempt that follows `previous`, or the run's first attempt if `previous` is None.

        Raise `RunIsLive` if `previous` is still live or another process creates the attempt first.
        """
        if previous:
            self.require_not_live(previous.health())
        attempt = self.attempt_after(previous)
        if not attempt.create(spec, **record):
            raise RunIsLive(f"Another process has just started {self.id}.")
        if previous is None:
            self.id_mark.write(b"")
        return attempt

    @property
    def id_mark(self) -> Location:
        """The marker file that records that this id has been used. It remains after the run is removed."""
        return self.folder.parent / IDS / self.id

    def last_saved(self) -> int | None:
        """Return the step of the last checkpoint on record, whether or not its files still exist."""
        fork = Attempt(self.folder, 1).read("attempt").get("fork") or {}
        return self.last_written("progress").get("checkpoint") or fork.get("step")

    def candidates(self) -> list[Checkpoint]:
        """Return the checkpoints that a resume tries, newest first. The last saved one counts even if it is gone."""
        candidates = self.checkpoints.committed()
        last_saved = self.last_saved()
        if last_saved is not None and all(checkpoint.step < last_saved for checkpoint in candidates):
            candidates.insert(0, self.checkpoints.at(last_saved))
        return candidates

    def newest_valid(
        self, load: Callable[[Checkpoint], T], candidates: list[Checkpoint] | None = None
    ) -> tuple[T | None, dict[int, str]]:
        """Call `load` on the `candidates`, newest first, until one does not raise `CorruptCheckpoint`.

        Return its result, and the error message for each corrupt checkpoint by step. The result is None only if the run
        never had a checkpoint. If every checkpoint is corrupt, raise `UserError`.
        """
        corrupt: dict[int, str] = {}
        for checkpoint in self.candidates() if candidates is None else candidates:
            try:
                return load(checkpoint), corrupt
            except CorruptCheckpoint as error:
                corrupt[checkpoint.step] = str(error)
        if corrupt:
            raise UserError(
                f"{self.id} has no valid checkpoint:\n{listing(list(corrupt.values()))}\n"
                "Restore the files, or launch a new run. A run never restarts from step 0 automatically."
            )
        return None, corrupt

    def checkpoint(self, step: int | None = None) -> Checkpoint:
        """Return the committed checkpoint at `step`, or the latest one."""
        committed = self.checkpoints.committed()
        if not committed:
            self.require_not_script("This")
            next_command = self.command("wait" if self.latest().health().live else "status")
            raise UserError(f"{self.id} has no checkpoint. It has to train first; see: {next_command}")
        for checkpoint in committed:
            if step in (None, checkpoint.step):
                return checkpoint
        steps = ", ".join(str(checkpoint.step) for checkpoint in reversed(committed))
        raise UserError(f"{self.id} has no checkpoint at step {step}. It has: {steps}.")

    def best(self, up_to: float = math.inf) -> Best:
        """Return the best evaluation among the steps up to `up_to` that have a checkpoint."""
        best = Best(self.latest().spec.manifest.checkpoint)
        if best.spec.best:
            saved = {checkpoint.step for checkpoint in self.checkpoints.committed() if checkpoint.step <= up_to}
            for record in reversed(list(self.metric_log().backward(saved))):
                best.update(record["step"], record)
        return best

    def metric_log(self) -> MetricLog:
        return MetricLog(self.attempts())

    def metrics(self) -> list[Record]:
        """Return all records of `metric_log` at once."""
        return list(self.metric_log())

    def last_logged(self, up_to: int) -> Record:
        """Return the latest training metrics at or before step `up_to`."""
        return self.metric_log().last_training_line(up_to)

    def status(self, attempt: Attempt | None = None, health: Health | None = None) -> dict[str, Any]:
        """Return the run's status as JSON data.

        By default it describes the latest attempt from the store's files alone, without asking the launcher.
        """
        attempt = attempt or self.latest()
        health = health or attempt.health()
        progress = self.last_written("progress")
        manifest = attempt.record["spec"]["manifest"]
        saved = [checkpoint.step for checkpoint in self.checkpoints.committed()]
        samples = [name for name in self.samples.names() if name.startswith("step-")]
        inputs = self.last_written("inputs")
        first = Attempt(self.folder, 1).record
        created, metrics = datetime.fromtimestamp(first["created"], UTC), progress.get("metrics", {})
        blow_ups = [{"step": step, "checkpoint": last_before(step, saved)} for step in progress.get("blow_ups", [])]
        return {
            "id": self.id,
            "name": manifest["name"],
            **vars(health),
            "step": max([progress.get("step", 0), *([] if progress else saved)]),
            "steps": manifest.get("train", {}).get("steps") or progress.get("steps"),
            "metrics": metrics,
            "skipped_steps": progress.get("skipped_steps", metrics.get("skipped_steps", 0)),
            "blow_ups": blow_ups,
            "checkpoints": saved[::-1],
            "samples": (self.samples / samples[-1]).uri if samples else None,
            "attempt": attempt.number,
            "job": attempt.record["job"],
            "image": attempt.record["image"],
            "created": created.isoformat(timespec="seconds"),
            "uri": self.folder.uri,
            **(self._script_status(manifest["script"]) if attempt.is_script else {}),
            "data": inputs.get("data"),
            "parent": inputs.get("parent"),
            "forked_from": first.get("fork"),
            **({"packages": attempt.record["packages"]} | self.last_written("choices")),
        }

    def _script_status(self, script: dict[str, Any]) -> dict[str, Any]:
        return {"script": script["path"], "output": self.output.uri if self.output.is_local else None}

    def remove(self) -> None:
        """Delete the run's folder. Raise `RunIsLive` if the run is live."""
        self.require_not_live(self.latest().health())
        # A full disk must not block the command that frees space.
        with contextlib.suppress(OSError):
            self.id_mark.write(b"")
        # Delete the attempts last: as long as they exist this is still a run, so an interrupted `rm` can be repeated.
        for name in sorted(self.folder.names(), key=lambda name: name == "attempts"):
            (self.folder / name).remove()
        self.folder.remove()
