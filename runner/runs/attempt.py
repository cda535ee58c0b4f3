"""An attempt is one launch or resume of a run, stored in the folder `attempts/N`.

Each file in that folder has exactly one writer:

File           Writer         Contents
attempt.json   submitter      Format version, spec, package versions, job and container image. Written once.
copying.json   submitter      Its heartbeat while it copies files for a fork or a rollback, if that takes long.
spec.json      supervisor     The completed spec, if `[lora]` depends on a file that only the nodes can read.
status.json    supervisor     State and heartbeat. In an object store, also a copy of progress.json for `runner ls`.
inputs.json    supervisor     Fingerprint of the data, the parent's weights, and the stage key.
index.json     supervisor     Which file in the store's cache lists the dataset's rows, and their sources.
choices.json   rank 0         What each "auto" setting resolved to, and the workers' package versions.
cache.json     rank 0         The cached features and plans in use, for `runner gc`.
progress.json  rank 0         The last completed step and its metrics.
stop.json      `runner stop`  Its existence requests a stop.
reserve        supervisor     Disk space held while it runs, so that it can still report a full disk.
round.json     supervisor     Rendezvous state. See `runner.agent.rendezvous`.
node-K.json    node K         Rendezvous state of each other node.
logs/K/        node K         Its log, as a `Journal`.
metrics/       rank 0         The logged metrics, as a `Journal`.
code-*.tar     submitter      A script's folder, if this attempt sent one. Later attempts refer to it.
output-*.json  node K         A script's output folder in an object store. See `runner.runs.script_output`.
"""

from __future__ import annotations

import contextlib
import platform
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from importlib import metadata
from typing import Any, Literal

from runner.credentials import redact, reveal
from runner.errors import Exit, RunnerError, UserError
from runner.manifest.runspec import RunSpec
from runner.processes import known_dead, known_running, repeating, suspended_family, this_process
from runner.storage import Location, require_known_format

FORMAT = 1
SCRIPT_FORMAT = 2
"""The format of a script run's attempts. Releases without script jobs then ask for an upgrade instead of crashing."""
CACHE = ".cache"
"""The store's folder for data that can be recomputed, such as fingerprints and encoded features."""
HEARTBEAT_SECONDS = 5
STALE_SECONDS = 60
"""An attempt that has sent no heartbeat for this long counts as lost."""
_RECORDED_PACKAGES = (
    *("runner", "torch", "numpy", "safetensors", "soundfile", "soxr"),
    *("torchao", "transformers", "peft", "bitsandbytes", "deepspeed"),
)

State = Literal["pending", "running", "stopped", "failed", "lost", "finished"]
LIVE_STATES = ("pending", "running")


class Superseded(RunnerError):
    """Raised when an attempt tries to write after a later attempt has taken over the run."""


@dataclass(frozen=True)
class Health:
    """An attempt's state and the reason for it, as stored in status.json."""

    state: State
    message: str = ""
    exit_code: int | None = None
    earlier_stage: str | None = None
    """The id of the earlier stage's run that this one is waiting for."""
    restarts: int = 0
    interrupted: bool = False
    """Whether node 0 saved and exited on a scheduler's signal. If so, the next attempt does not count as a restart."""
    suspended: bool = False
    """Whether its processes are paused on this machine, as by SIGSTOP. The unsaved steps are still in their memory."""

    @property
    def live(self) -> bool:
        return self.state in LIVE_STATES


def package_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed packages that can affect a result."""
    versions = {"python": platform.python_version()}
    for name in _RECORDED_PACKAGES:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def _status(health: Health) -> dict[str, Any]:
    return {**vars(health), "heartbeat": time.time(), "supervisor": this_process()}


_clock_lock = threading.Lock()
_clock_offsets: dict[Location, tuple[float, float | None]] = {}
"""For each store, when its clock was last compared with ours, and the result."""


def _store_clock_offset(store: Location) -> float | None:
    """Return how many seconds the store's clock is ahead of ours, or None if a probe file cannot be written there."""
    with _clock_lock:
        measured_at, offset = _clock_offsets.get(store, (0.0, None))
        if not 0 <= time.time() - measured_at < HEARTBEAT_SECONDS:
            offset = None
            with contextlib.suppress(OSError):
                (probe := store / CACHE / "clock").write(b"")
                offset = probe.modified() - time.time()
            _clock_offsets[store] = (time.time(), offset)
        return offset


class Attempt:
    """Reads and writes the files of one attempt. Only the attempt with the highest number owns the run."""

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
        code: dict[str, str] | None = None,
    ) -> bool:
        """Write attempt.json exclusively, and return False if another process created the attempt first.

        For a forked run, `fork` holds the parent run and step. `plain_urls` stores URLs unredacted, for a container
        image whose code is too old to read credential placeholders. For a script, `code` holds the file and the digest
        of its folder's archive.
        """
        record = {"format": FORMAT, "created": time.time(), "submitter": this_process(), "packages": package_versions()}
        record |= {"job": job, "image": image, "allow_change": allow_change, "fork": fork, "file": spec.file}
        record["spec"] = spec.dump() if plain_urls else redact(spec.dump())
        if code:
            record |= {"format": SCRIPT_FORMAT, "code": code}
        return (self.folder / "attempt.json").create_json(record)

    def hand_on(self) -> Attempt | None:
        """Create and return the next attempt within the same job, or None if another process created it first."""
        successor = Attempt(self.run_folder, self.number + 1)
        inherited = {key: self.record[key] for key in ("job", "image", "allow_change", "code") if key in self.record}
        return successor if successor.create(self.spec, **inherited) else None

    def in_job_of(self, other: Attempt) -> bool:
        """Return whether both attempts belong to the same launcher job."""
        return self.record["job"] is not None and self.record["job"] == other.record["job"]

    def log_folder(self, node: int) -> Location:
        return self.folder / "logs" / str(node)

    def exists(self) -> bool:
        return (self.folder / "attempt.json").exists()

    @cached_property
    def record(self) -> dict[str, Any]:
        """The contents of attempt.json."""
        record = self.read("attempt")
        if "format" not in record:
            raise UserError(f"{self.folder}/attempt.json is missing or was not written by runner.")
        require_known_format(record, SCRIPT_FORMAT if "code" in record else FORMAT, self.run_folder)
        return record

    @property
    def is_script(self) -> bool:
        """Whether this attempt runs a user's script, and not runner's training loop."""
        return "code" in self.record

    @cached_property
    def spec(self) -> RunSpec:
        """The settings of this attempt, with URL credentials restored from the environment."""
        spec = RunSpec.load(reveal(self.record["spec"]))
        if spec.stages()[0].open_lora_keys and (completed := self.read("spec")):
            spec = RunSpec.load(reveal(completed))
        return replace(spec, file=self.record.get("file"))

    def complete_spec(self, spec: RunSpec) -> None:
        """Replace a spec that has open `[lora]` keys with the one that settles them."""
        self.write("spec", redact(spec.dump()))
        self.spec = spec

    def read(self, name: str) -> dict[str, Any]:
        """Return the contents of `NAME.json`, or an empty dict if it does not exist."""
        file = self.folder / f"{name}.json"
        try:
            return file.read_json() or {}
        except ValueError as error:
            # These files are rewritten often and without fsync, so a power failure can leave them empty.
            if name in ("status", "progress", "copying"):
                return {}
            raise UserError(f"{file} is corrupt: {error}") from error

    def write(self, name: str, value: dict[str, Any], *, durable: bool = True) -> None:
        """Replace `NAME.json` atomically."""
        (self.folder / f"{name}.json").write_json(value, durable=durable)

    def owns_run(self) -> bool:
        """Return whether this is the run's latest attempt."""
        return self.exists() and not Attempt(self.run_folder, self.number + 1).exists()

    def require_ownership(self) -> None:
        """Raise `Superseded` unless this is the run's latest attempt."""
        if not self.owns_run():
            raise Superseded(f"Attempt {self.number} has been superseded by a later one, and cannot save anymore.")

    def claim(self) -> bool:
        """Create status.json to become the supervisor. Return False if the attempt was already claimed or abandoned."""
        return (self.folder / "status.json").create_json(_status(Health("pending")))

    def report(self, health: Health) -> None:
        """Write `health` to status.json, with a fresh heartbeat."""
        # The copy saves `runner ls` a request. See `Snapshot.use_heartbeat`.
        progress = self.read("progress") if health.live and not self.folder.is_local else {}
        self.write("status", _status(health) | ({"progress": progress} if progress else {}), durable=not health.live)

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Send the submitter's heartbeats while the block runs, since the attempt has no supervisor to send any yet."""

        def beat() -> None:
            if self.owns_run():
                self.write("copying", {"heartbeat": time.time()}, durable=False)

        with repeating(beat, HEARTBEAT_SECONDS):
            yield

    def has_concluded(self) -> bool:
        """Return whether a final state has been recorded."""
        return self.read("status").get("state", "pending") not in LIVE_STATES

    def health(self) -> Health:
        """Return the recorded state, or "lost" if the supervisor has died or stopped sending heartbeats."""
        health, reason_lost = self._health()
        if reason_lost:
            # Check again: it may have exited normally between reading its status and looking for its process.
            health, reason_lost = self._health()
        return Health("lost", reason_lost, Exit.FAILED) if reason_lost else health

    def _health(self) -> tuple[Health, str | None]:
        """Return the recorded health and, if the attempt appears to be lost, the reason."""
        if status := self.read("status"):
            health = Health(**{field.name: status[field.name] for field in fields(Health) if field.name in status})
            process, heartbeat = status["supervisor"], ("status", status["heartbeat"])
        else:
            health, process, copying = Health("pending"), self.record["submitter"], self.read("copying")
            heartbeat = ("copying", copying["heartbeat"]) if copying else ("attempt", self.record["created"])
        # A dead process is expected in two cases: the submitter of a container job, and a node that exited cleanly on a
        # scheduler's signal.
        if health.live and known_dead(process) and not health.interrupted and (status or not self.record["image"]):
            return health, "Its process exited without reporting a status, as after kill -9."
        if health.live and status and (pids := " ".join(map(str, suspended_family(process)))):
            return replace(
                health, message=f"It is suspended. Continue it with: kill -CONT {pids}", suspended=True
            ), None
        # A process that is known to be running is not lost, even without heartbeats: it may be unable to reach the
        # store.
        needs_heartbeat = health.live and not (status and known_running(process))
        if needs_heartbeat and (seconds := self._age(*heartbeat)) > STALE_SECONDS:
            return health, f"It has sent no heartbeat for {seconds:.0f} seconds."
        return health, None

    def _age(self, name: str, written_at: float) -> float:
        """Return how many seconds ago `NAME.json` was written.

        The writer's clock may differ from ours, so unless the timestamp looks recent, the age is measured with the
        store's clock. A reader without write permission has to rely on its own.
        """
        if not -HEARTBEAT_SECONDS < (seconds := time.time() - written_at) <= STALE_SECONDS:
            with contextlib.suppress(OSError):
                if (offset := _store_clock_offset(self.run_folder.parent)) is not None:
                    seconds = time.time() + offset - (self.folder / f"{name}.json").modified()
        return seconds

    def request_stop(self) -> None:
        self.write("stop", {"time": time.time()})

    def stop_requested(self) -> bool:
        return (self.folder / "stop.json").exists()
