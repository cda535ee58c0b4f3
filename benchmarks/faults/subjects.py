"""A run that gets one fault at each start until it finishes, and is then compared with an uninterrupted run."""

from __future__ import annotations

import contextlib
import functools
import secrets
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

from benchmarks.faults.launches import HERE, Gate, Launch, require
from benchmarks.racing import options
from benchmarks.s3_server import Relay
from runner.runs.attempt import LIVE_STATES
from runner.runs.run import Run
from runner.runs.store import Store
from runner.train.meter import TIMED

LAYOUTS = {
    "one rank": ("data.workers=1",),
    "ddp": ("parallel.processes_per_node=2", "data.workers=1"),
    "fsdp": ("parallel.processes_per_node=2", "parallel.type=fsdp"),
}
_DEFAULTS = ("launch.max_restarts=0", "parallel.timeout_minutes=30")
_reference_lock = threading.Lock()


def results(run: Run) -> tuple[Any, ...]:
    """Return the last checkpoint's contents, all metrics except the timings, and all samples."""
    files = sorted((entry["part"], entry["sha256"]) for entry in run.checkpoint().files.values())
    metrics = [{key: value for key, value in record.items() if key not in TIMED} for record in run.metrics()]
    samples = [(run.samples / step / "1.wav").read() for step in run.samples.names()]
    return files, metrics, samples


@functools.cache
def _uninterrupted(layout: str) -> tuple[Any, ...]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        subject = Subject(Path(folder), layout, "disk", cleanup)
        subject.start().end(0)
        found = results(subject.run)
        require(
            [record["step"] for record in found[1]] == list(range(1, 31)), "an uninterrupted run logs each step once"
        )
        return found


class Subject:
    """The run under test, and its store."""

    run: Run

    def __init__(self, folder: Path, layout: str, medium: str, cleanup: contextlib.ExitStack) -> None:
        self.layout, self.ranks, self._folder = layout, 1 if layout == "one rank" else 2, folder
        self.launches: list[Launch] = []
        self._variables: dict[str, str] = {}
        self.store = Store(place := Path(tempfile.mkdtemp(dir=folder)))
        if medium == "s3":
            self.relay = cleanup.enter_context(contextlib.closing(Relay()))
            self.store, self._variables = Store(f"s3://bucket/{place.name}"), {"AWS_ENDPOINT_URL": self.relay.url}
        elif medium == "small disk":
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", place], check=True)
            cleanup.callback(lambda: subprocess.run(["umount", "--lazy", place], check=True))
        cleanup.callback(self.reset)
        self.reset()

    def reset(self) -> None:
        """Kill the run's launches, remove it, and pick a new run id."""
        for launch in self.launches:
            launch.kill()
        if self.launches:
            self.run.folder.remove()
        self.run, self.launches = self.store.run(secrets.token_hex(4)), []

    def command(self, *arguments: object, gate: Gate | None = None, **variables: str) -> Launch:
        self.launches.append(
            Launch(self._folder, [*arguments, "--runs", self.store.folder], gate, self._variables | variables)
        )
        return self.launches[-1]

    def start(self, gate: Gate | None = None, *settings: str, **variables: str) -> Launch:
        """Launch the run, or resume it if it exists."""
        if self.run.attempts():
            return self.command("resume", self.run.id, *options([*_DEFAULTS, *settings]), gate=gate, **variables)
        own = options([*LAYOUTS[self.layout], *settings])
        return self.command("launch", HERE / "run.toml", "--run-id", self.run.id, *own, gate=gate, **variables)

    def _require_same_as_uninterrupted(self) -> None:
        with _reference_lock:
            expected = _uninterrupted(self.layout)
        for name, own, theirs in zip(("weights", "metrics", "samples"), results(self.run), expected, strict=True):
            require(own == theirs, f"it ends with the uninterrupted run's {name}")

    def check_invariants(self, had_saved: bool) -> str:
        """Check what must hold after any fault, and return the run's state."""
        status = self.run.status()
        require(status["state"] not in LIVE_STATES, "it is not reported as running")
        require(status["checkpoints"] or not had_saved, "it keeps a checkpoint")
        require(not had_saved or "begins at step 0" not in self.launches[-1].output, "it does not start over")
        if status["state"] == "finished":
            self._require_same_as_uninterrupted()
            self.reset()
        elif status["state"] != "stopped":
            require(status["message"], "it names a cause")
        return str(status["state"])
