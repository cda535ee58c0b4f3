"""One run in the store."""

from __future__ import annotations

import contextlib
import json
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
from runner.runs.journal import JournalReader, lines_backwards
from runner.storage import Location

T = TypeVar("T")


START_MARK = "starts_after"
"""Key of the record that opens each start's metrics. It supersedes what was logged for later steps."""
ROLLED_BACK = "rolled-back"
IDS = ".ids"
"""The store's folder with an empty file for every id that it has ever held."""
STORE_WAS_GIVEN = "RUNNER_RUNS_GIVEN"
"""Set where RUNNER_RUNS comes from `runner --runs`, and not from the user's shell."""


def default_store() -> Location:
    return Location.of(os.environ.get("RUNNER_RUNS") or "runs")


class RunIsLive(UserError):
    """Only one attempt runs at a time."""


class Run:
    def __init__(self, folder: Location) -> None:
        self.folder, self.id = folder, folder.name
        self.checkpoints = Checkpoints(folder)
        self.samples, self.evaluations = folder / "samples", folder / "evaluations"
        is_rolled_back = folder.parent.name == ROLLED_BACK and folder.name.startswith("attempt-")
        self._store = folder.parent.parent.parent if is_rolled_back else folder.parent
        self.cache = self._store / CACHE

    @property
    def store_option(self) -> list[str]:
        """What the user's next command needs in order to find this run's store."""
        is_found = STORE_WAS_GIVEN not in os.environ and self._store == default_store()
        return [] if is_found else ["--runs", self._store.uri]

    @property
    def reference(self) -> str:
        """What names it in a manifest: its id, or its URI if the id would need `--runs`."""
        return self.folder.uri if self.store_option or self.folder.parent != self._store else self.id

    def command(self, verb: str, *arguments: object) -> str:
        """For a message. It works as printed."""
        name = self.id if self.folder.parent == self._store else self.folder.uri
        return shlex.join(["runner", verb, name, *map(str, arguments), *self.store_option])

    def attempts(self) -> list[Attempt]:
        """Earliest first."""
        numbers = sorted(int(name) for name in (self.folder / "attempts").names() if name.isdecimal())
        attempts = [Attempt(self.folder, number) for number in numbers]
        # On a disk, an attempt's folder appears a moment before the file that creates it.
        return attempts if not attempts or attempts[-1].exists() else attempts[:-1]

    def latest(self) -> Attempt:
        if not (attempts := self.attempts()):
            raise UserError(f"There is no run at {self.folder}.")
        return attempts[-1]

    def last_written(self, name: str) -> dict[str, Any]:
        """A file of the latest attempt that got far enough to write it."""
        return next(filter(None, (attempt.read(name) for attempt in reversed(self.attempts()))), {})

    def require_not_live(self, health: Health) -> None:
        if health.suspended:
            raise RunIsLive(
                f"{self.id} may hold unsaved steps. {health.message}\nOr have it save and stop: {self.command('stop')}"
            )
        if health.live:
            raise RunIsLive(f"{self.id} is {health.state}. Stop it first: {self.command('stop')}")

    def attempt_after(self, previous: Attempt | None) -> Attempt:
        return Attempt(self.folder, previous.number + 1 if previous else 1)

    def start_after(self, previous: Attempt | None, spec: RunSpec, **record: Any) -> Attempt:
        """Take the run over from `previous`; with None, create it."""
        if previous:
            self.require_not_live(previous.health())
        attempt = self.attempt_after(previous)
        if not attempt.create(spec, **record):
            raise RunIsLive(f"Someone else has just started {self.id}.")
        if previous is None:
            self.id_mark.write(b"")
        return attempt

    @property
    def id_mark(self) -> Location:
        return self.folder.parent / IDS / self.id

    def last_saved(self) -> int | None:
        """The step of the last checkpoint that the run is known to have had, whether or not its files are there."""
        fork = Attempt(self.folder, 1).read("attempt").get("fork") or {}
        return self.last_written("progress").get("checkpoint") or fork.get("step")

    def newest_valid(self, load: Callable[[Checkpoint], T]) -> tuple[T | None, dict[int, str]]:
        """Load the newest checkpoint that `load` finds undamaged, and say what was wrong with the later ones.

        Gives None only for a run that never had a checkpoint.
        """
        candidates = self.checkpoints.committed()
        last_saved = self.last_saved()
        if last_saved is not None and all(checkpoint.step < last_saved for checkpoint in candidates):
            candidates.insert(0, self.checkpoints.at(last_saved))
        damaged: dict[int, str] = {}
        for checkpoint in candidates:
            try:
                return load(checkpoint), damaged
            except CorruptCheckpoint as error:
                damaged[checkpoint.step] = str(error)
        if damaged:
            raise UserError(
                f"{self.id} has no sound checkpoint:\n{listing(list(damaged.values()))}\n"
                "Restore the files, or launch a new run. A run never starts over by itself."
            )
        return None, damaged

    def checkpoint(self, step: int | None = None) -> Checkpoint:
        """The one at this step, or the newest."""
        committed = self.checkpoints.committed()
        if not committed:
            way_on = self.command("wait" if self.latest().health().live else "status")
            raise UserError(f"{self.id} has no checkpoint. It has to train first; see: {way_on}")
        for checkpoint in committed:
            if step in (None, checkpoint.step):
                return checkpoint
        steps = ", ".join(str(checkpoint.step) for checkpoint in reversed(committed))
        raise UserError(f"{self.id} has no checkpoint at step {step}. It has: {steps}.")

    def best(self, up_to: float = math.inf) -> Best:
        """Among the steps that have a checkpoint."""
        best = Best(self.latest().spec.manifest.checkpoint)
        if best.spec.best:
            saved = {checkpoint.step for checkpoint in self.checkpoints.committed() if checkpoint.step <= up_to}
            for record in self.metrics():
                if record["step"] in saved:
                    best.offer(record["step"], record)
        return best

    def metrics(self) -> list[dict[str, Any]]:
        """Each logged step once, in order."""
        steps: list[dict[str, Any]] = []
        for attempt in self.attempts():
            for record in map(json.loads, JournalReader(attempt.folder / "metrics").new_lines()):
                if START_MARK in record:
                    while steps and steps[-1]["step"] > record[START_MARK]:
                        steps.pop()
                elif steps and steps[-1]["step"] == record["step"]:
                    steps[-1].update(record)
                elif "loss" in record:
                    steps.append(record)
        return steps

    def last_logged(self, up_to: int) -> dict[str, Any]:
        """The newest record of a step up to this one. It reads no more than it must."""
        lines = (line for attempt in reversed(self.attempts()) for line in lines_backwards(attempt.folder / "metrics"))
        return next((r for r in map(json.loads, lines if up_to else ()) if "loss" in r and r["step"] <= up_to), {})

    def status(self, attempt: Attempt | None = None, health: Health | None = None) -> dict[str, Any]:
        """By default, of the latest attempt as the store alone knows it."""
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
            "steps": manifest["train"]["steps"] or progress.get("steps"),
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
            "data": inputs.get("data"),
            "parent": inputs.get("parent"),
            "forked_from": first.get("fork"),
            **({"packages": attempt.record["packages"]} | self.last_written("choices")),
        }

    def remove(self) -> None:
        self.require_not_live(self.latest().health())
        # A full disk must not stop the command that frees it.
        with contextlib.suppress(OSError):
            self.id_mark.write(b"")
        # The attempts go last: until they do this is still a run, which `rm` can finish removing.
        for name in sorted(self.folder.names(), key=lambda name: name == "attempts"):
            (self.folder / name).remove()
        self.folder.remove()
