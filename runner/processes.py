"""Knowing whether a process lives, leaving no orphans, and turning signals into a flag."""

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
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_LONGEST_LOOK_SECONDS = 5


class Process(TypedDict):
    machine: str
    pid: int
    started: float


@cache
def _machine() -> str:
    """Equal for two processes only if they see the same process ids: containers may share a host name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)


def _started(process: psutil.Process) -> float:
    # Measured from boot, so that setting the clock does not move it.
    return process.create_time() - psutil.boot_time()


def this_process() -> Process:
    return {"machine": _machine(), "pid": os.getpid(), "started": _started(psutil.Process())}


def known_dead(process: Process) -> bool:
    """False for a process on another machine, of which only a heartbeat can tell."""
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
    """On this machine, and not suspended."""
    with contextlib.suppress(psutil.Error):
        here = process["machine"] == _machine() and not known_dead(process)
        return here and psutil.Process(process["pid"]).status() != psutil.STATUS_STOPPED
    return False


def suspended_family(process: Process) -> list[int]:
    """If the process is suspended on this machine: its id and those of its descendants. Otherwise none."""
    with contextlib.suppress(psutil.Error):
        if process["machine"] == _machine() and not known_dead(process) and not known_running(process):
            found = psutil.Process(process["pid"])
            return [member.pid for member in (found, *found.children(recursive=True))]
    return []


def die_with_parent() -> None:
    """End this process when the one that started it ends, even by kill -9, and ask the same of its children."""
    parent = os.environ.get(PARENT_VARIABLE)
    os.environ[PARENT_VARIABLE] = str(os.getpid())

    def watch() -> None:
        while str(os.getppid()) == parent:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    if parent:
        threading.Thread(target=watch, name="lifeline", daemon=True).start()


class StopFlag:
    """Set by a signal or by anyone else, and read at a safe point. It takes no lock, as a handler must not."""

    requested = False
    signalled = False

    def request(self) -> None:
        self.requested = True

    def _handle(self, *_: object) -> None:
        self.requested = self.signalled = True

    def listen(self) -> StopFlag:
        for number in STOP_SIGNALS:
            # Under nohup a hang-up is ignored, and must stay so.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)
        return self


class Silence:
    """For how long a value that should keep changing has not, by this process's own clock."""

    def __init__(self) -> None:
        self._value: object = None
        self._seconds, self._looked_at = 0.0, time.monotonic()

    def seconds(self, value: object) -> float:
        # While the watcher itself was suspended or cut off from the store, it could have seen nothing.
        watched = min((now := time.monotonic()) - self._looked_at, _LONGEST_LOOK_SECONDS)
        self._seconds = self._seconds + watched if value == self._value else 0
        self._value, self._looked_at = value, now
        return self._seconds


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For heavy imports. Their objects all live on, so looking for garbage among them is lost time, now and later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `action` from a thread while the block runs. A failure, such as a store that is away, is tried again."""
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
