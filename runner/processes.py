"""Process utilities: liveness checks, exiting with the parent, stop signals, and background polling."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TypedDict

import psutil

PARENT_VARIABLE = "RUNNER_PARENT_PID"
"""Environment variable with the PID that `die_with_parent` watches."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_MAX_POLL_GAP_SECONDS = 5


class Process(TypedDict):
    """Identifies a process in the run store. The start time guards against a reused PID."""

    machine: str
    pid: int
    started: float


@cache
def _machine() -> str:
    """Return an id that two processes share only if they share a PID namespace. Containers may share a host name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)


def _started(process: psutil.Process) -> float:
    # Measured from boot, so that changing the system clock does not affect it.
    return process.create_time() - psutil.boot_time()


def this_process() -> Process:
    return {"machine": _machine(), "pid": os.getpid(), "started": _started(psutil.Process())}


def known_dead(process: Process) -> bool:
    """Return whether the process has certainly exited. False on another machine, where only a heartbeat can tell."""
    if process["machine"] != _machine():
        return False
    try:
        found = psutil.Process(process["pid"])
        return found.status() == psutil.STATUS_ZOMBIE or abs(_started(found) - process["started"]) > 2
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def known_running(process: Process) -> bool:
    """Return whether the process is on this machine, alive and not suspended."""
    with contextlib.suppress(psutil.Error):
        here = process["machine"] == _machine() and not known_dead(process)
        return here and psutil.Process(process["pid"]).status() != psutil.STATUS_STOPPED
    return False


def suspended_family(process: Process) -> list[int]:
    """Return the PIDs of the process and its descendants if it is suspended on this machine, else an empty list."""
    with contextlib.suppress(psutil.Error):
        if process["machine"] == _machine() and not known_dead(process) and not known_running(process):
            found = psutil.Process(process["pid"])
            return [member.pid for member in (found, *found.children(recursive=True))]
    return []


def die_with_parent() -> None:
    """Kill this process when its parent exits, even by kill -9, and set `PARENT_VARIABLE` for its own children."""
    parent = os.environ.get(PARENT_VARIABLE)
    os.environ[PARENT_VARIABLE] = str(os.getpid())

    def watch() -> None:
        while str(os.getppid()) == parent:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    if parent:
        threading.Thread(target=watch, name="parent-watchdog", daemon=True).start()


class StopFlag:
    """A stop request, set by a signal or by `request` and checked at a safe point.

    It uses no lock, because a signal handler must not take one.
    """

    requested = False
    signalled = False

    def request(self) -> None:
        self.requested = True

    def _handle(self, *_: object) -> None:
        self.requested = self.signalled = True

    def listen(self) -> StopFlag:
        """Install handlers that set this flag on SIGTERM, SIGINT and SIGHUP, and return the flag."""
        for number in STOP_SIGNALS:
            # Under nohup SIGHUP is ignored, and must stay ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)
        return self


class StallTimer:
    """Measures how long a value that should keep changing has stayed the same, on this process's own clock."""

    def __init__(self) -> None:
        self._value: object = None
        self._seconds, self._polled_at = 0.0, time.monotonic()

    def seconds(self, value: object) -> float:
        """Record the current value, and return the seconds since it last changed."""
        # Cap each interval: while this process was suspended or cut off from the store, it could not see changes.
        elapsed = min((now := time.monotonic()) - self._polled_at, _MAX_POLL_GAP_SECONDS)
        self._seconds = self._seconds + elapsed if value == self._value else 0
        self._value, self._polled_at = value, now
        return self._seconds


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause garbage collection during heavy imports, and freeze the objects that they create.

    Those objects live until exit, so scanning them is wasted time, both during the import and afterward.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `action` every `seconds` from a thread while the block runs.

    Exceptions, such as those of an unreachable store, are ignored, so the next call is a retry.
    """
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            with contextlib.suppress(Exception):
                action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
