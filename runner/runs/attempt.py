"""One start of a run: the folder `attempts/N`. Each file in it has one writer.

attempt.json   the submitter, once: format version, spec, package versions, the job and its image
status.json    the supervisor: state and heartbeat
inputs.json    the supervisor: the data's fingerprint, the parent's weights, the stage's key
index.json     the supervisor: which file in the store's cache lists the rows, and their sources
choices.json   rank 0: what each "auto" chose, and the workers' package versions
cache.json     rank 0: which of the cache's features and plans it reads, for `runner gc`
progress.json  rank 0: the last finished step and its metrics
stop.json      `runner stop`
reserve        the supervisor, while it runs: room for saying that the disk is full
round.json     the supervisor, and node-K.json each other node: see launch/rounds.py
logs/K/        node K's journal
metrics/       rank 0's journal
"""

from __future__ import annotations

import contextlib
import platform
import time
from dataclasses import dataclass, fields, replace
from functools import cached_property
from importlib import metadata
from typing import Any, Literal

from runner.credentials import redact, reveal
from runner.errors import Exit, RunnerError, UserError
from runner.manifest.runspec import RunSpec
from runner.processes import known_dead, known_running, suspended_family, this_process
from runner.storage import Location, require_known_format

FORMAT = 1
CACHE = ".cache"
"""The store's folder for what can be computed again: fingerprints and features."""
HEARTBEAT_SECONDS = 5
STALE_SECONDS = 60
_RECORDED = (
    *("runner", "torch", "numpy", "safetensors", "soundfile", "soxr"),
    *("torchao", "transformers", "peft", "bitsandbytes", "deepspeed"),
)

State = Literal["pending", "running", "stopped", "failed", "lost", "finished"]


class Superseded(RunnerError):
    """A later attempt owns the run now."""


@dataclass(frozen=True)
class Health:
    state: State
    message: str = ""
    exit_code: int | None = None
    earlier_stage: str | None = None
    """The run that this one is waiting for."""
    restarts: int = 0
    interrupted: bool = False
    """Node 0 has saved and left on a scheduler's signal, so its successor costs no restart."""
    suspended: bool = False
    """Its processes are on this machine and stopped, as by SIGSTOP. They still hold the steps since the last save."""

    @property
    def live(self) -> bool:
        return self.state in ("pending", "running")


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _RECORDED:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def _status(health: Health) -> dict[str, Any]:
    return {**vars(health), "heartbeat": time.time(), "supervisor": this_process()}


class Attempt:
    def __init__(self, run_folder: Location, number: int) -> None:
        self.run_folder, self.number = run_folder, number
        self.folder = run_folder / "attempts" / str(number)

    def create(
        self,
        spec: RunSpec,
        *,
        job: dict[str, Any] | None = None,
        image: dict[str, Any] | None = None,
        allow_change: bool = False,
        fork: dict[str, Any] | None = None,
        plain_urls: bool = False,
    ) -> bool:
        """False if someone else created this attempt first.

        `fork` is the run and step that a fork begins from. `plain_urls` is for an image that cannot read placeholders.
        """
        record = {"format": FORMAT, "created": time.time(), "submitter": this_process(), "packages": package_versions()}
        record |= {"job": job, "image": image, "allow_change": allow_change, "fork": fork, "file": spec.file}
        record["spec"] = spec.dump() if plain_urls else redact(spec.dump())
        return (self.folder / "attempt.json").create_json(record)

    def hand_on(self) -> Attempt | None:
        """Create the next attempt, in the same job. None if someone else created it first."""
        successor = Attempt(self.run_folder, self.number + 1)
        kept = {key: self.record[key] for key in ("job", "image", "allow_change")}
        return successor if successor.create(self.spec, **kept) else None

    def in_job_of(self, other: Attempt) -> bool:
        return self.record["job"] is not None and self.record["job"] == other.record["job"]

    def log_folder(self, node: int) -> Location:
        return self.folder / "logs" / str(node)

    def exists(self) -> bool:
        return (self.folder / "attempt.json").exists()

    @cached_property
    def record(self) -> dict[str, Any]:
        record = self.read("attempt")
        if "format" not in record:
            raise UserError(f"{self.folder}/attempt.json is missing or is not one of ours.")
        require_known_format(record, FORMAT, self.run_folder)
        return record

    @cached_property
    def spec(self) -> RunSpec:
        return replace(RunSpec.load(reveal(self.record["spec"])), file=self.record.get("file"))

    def read(self, name: str) -> dict[str, Any]:
        file = self.folder / f"{name}.json"
        try:
            return file.read_json() or {}
        except ValueError as error:
            # These two are rewritten all the time without a sync, so a power cut may leave them empty.
            if name in ("status", "progress"):
                return {}
            raise UserError(f"{file} is damaged: {error}") from error

    def write(self, name: str, value: dict[str, Any], *, durable: bool = True) -> None:
        (self.folder / f"{name}.json").write_json(value, durable=durable)

    def owns_run(self) -> bool:
        return self.exists() and not Attempt(self.run_folder, self.number + 1).exists()

    def require_ownership(self) -> None:
        if not self.owns_run():
            raise Superseded(f"Attempt {self.number} no longer owns the run, so it saves nothing more.")

    def claim(self) -> bool:
        """Write the first status. False if this attempt has had a supervisor before, or was given up."""
        return (self.folder / "status.json").create_json(_status(Health("pending")))

    def report(self, health: Health) -> None:
        self.write("status", _status(health), durable=not health.live)

    def has_concluded(self) -> bool:
        return self.read("status").get("state", "pending") not in ("pending", "running")

    def health(self) -> Health:
        health, reason_lost = self._health()
        if reason_lost:
            # It may have ended properly between our reading its status and our looking for its process.
            health, reason_lost = self._health()
        return Health("lost", reason_lost, Exit.FAILED) if reason_lost else health

    def _health(self) -> tuple[Health, str | None]:
        if status := self.read("status"):
            health = Health(**{field.name: status[field.name] for field in fields(Health) if field.name in status})
            process, heartbeat = status["supervisor"], status["heartbeat"]
        else:
            health, process, heartbeat = Health("pending"), self.record["submitter"], self.record["created"]
        # Neither the submitter of a container nor a node that has left in order is expected to live on.
        if health.live and known_dead(process) and not health.interrupted and (status or not self.record["image"]):
            return health, "Its process ended without a word, as after kill -9."
        if health.live and status and (family := " ".join(map(str, suspended_family(process)))):
            return replace(
                health, message=f"It is suspended. Continue it with: kill -CONT {family}", suspended=True
            ), None
        # One that is seen to run may only be cut off from the store.
        unseen = health.live and not (status and known_running(process))
        if unseen and (seconds := self._age("status" if status else "attempt", heartbeat)) > STALE_SECONDS:
            return health, f"It has sent no heartbeat for {seconds:.0f} seconds."
        return health, None

    def _age(self, name: str, written_at: float) -> float:
        """The writer's clock and ours may disagree. So unless it looks fresh, the store's own clock decides."""
        if not -HEARTBEAT_SECONDS < (seconds := time.time() - written_at) <= STALE_SECONDS:
            # A reader without the right to write has only its own clock.
            with contextlib.suppress(OSError):
                (probe := self.run_folder.parent / CACHE / "clock").write(b"")
                seconds = probe.modified() - (self.folder / f"{name}.json").modified()
        return seconds

    def request_stop(self) -> None:
        self.write("stop", {"time": time.time()})

    def stop_requested(self) -> bool:
        return (self.folder / "stop.json").exists()
