"""One invocation of the `runner` command, which can be paused at a chosen function call."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from benchmarks.racing import RUNNER

HERE = Path(__file__).parent


class GuaranteeViolated(Exception):
    """runner did not do what its docs guarantee."""


class NotReached(Exception):
    """The run finished before the fault's moment came."""


def require(holds: object, guarantee: str) -> None:
    if not holds:
        raise GuaranteeViolated(guarantee)


def until(condition: Callable[[], object], seconds: float, guarantee: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, f"{guarantee}, within {seconds:g} seconds")
        time.sleep(0.1)


@dataclass(frozen=True)
class Gate:
    """The call at which one process of a launch is paused, or another `action` happens. See gate/sitecustomize.py."""

    module: str
    function: str
    call: int = 1
    rank: int | None = 0
    """None selects the command's own process."""
    naming: str = ""
    """Only calls whose first argument contains this text are counted."""
    action: str = "wait"


class Launch:
    """A running command and all of its descendant processes."""

    def __init__(
        self, folder: Path, arguments: Sequence[object], gate: Gate | None, variables: Mapping[str, str]
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        # The command's temporary folders survive a SIGKILL, so they go into a folder that the campaign removes.
        environment = {**os.environ, **variables, "TMPDIR": str(self._folder), "OMP_NUM_THREADS": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(HERE / "gate"), os.environ.get("PYTHONPATH"))))
        if gate:
            (self._folder / "gate.json").write_text(json.dumps(asdict(gate)))
            environment["FAULT_GATE"] = str(self._folder)
        with (self._folder / "output").open("w") as output:
            command = [*RUNNER, *map(str, arguments)]
            self._process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        self.launcher = psutil.Process(self._process.pid)
        self._seen = {self.launcher}

    @property
    def output(self) -> str:
        return (self._folder / "output").read_text()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def family(self) -> list[psutil.Process]:
        """Return the command's process and its current descendants."""
        with contextlib.suppress(psutil.Error):
            self._seen.update(found := [self.launcher, *self.launcher.children(recursive=True)])
            return found
        return []

    def rank(self, number: int) -> psutil.Process:
        """Return a rank's process. Its loader processes have the same RANK, but are listed after it."""
        return next(process for process in self.family() if process.environ().get("RANK") == str(number))

    def at_gate(self) -> Launch:
        """Wait until a process reaches the gate."""
        until(lambda: (self._folder / "reached").exists() or self.has_ended, 300, "it reaches its next steps")
        if not (self._folder / "reached").exists():
            require(self._process.returncode == 0, "it resumes")
            raise NotReached
        self.family()
        return self

    def open_gate(self) -> None:
        (self._folder / "open").touch()

    def end(self, *codes: int, saying: str = "") -> int:
        """Wait for the command to end, and check its exit code, its output, and that it leaves no process behind."""
        until(lambda: not self.family() or self.has_ended, 400, "it ends")
        code = self._process.wait()
        require(code in codes, f"it exits with one of {codes}, not {code}")
        require(saying in self.output, f'it says "{saying}"')
        until(lambda: not any(map(_is_alive, self._seen)), 15, "it leaves no process behind")
        return code

    def kill(self) -> None:
        self.family()
        send(signal.SIGKILL, *self._seen)
        self._process.wait()


def send(number: int, *processes: psutil.Process) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
