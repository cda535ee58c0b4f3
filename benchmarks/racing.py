"""Times whole programs against each other on a machine whose speed drifts.

All of them stay alive, and take turns of under a second: the others are suspended meanwhile. Each has a clock that
runs only in its turns. Its speed is the slope of the steps that it prints against that clock.
"""

from __future__ import annotations

import contextlib
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
RUNNER = [sys.executable, "-m", "runner"]
TTS = ROOT / "manifests/tts_stage1.toml"
ENDLESS = ("train.steps=10000000", "checkpoint.every=10000000")
_STEP = re.compile(r"step (\d+)")
_TURN_SECONDS = 0.7

Command = Sequence[object]


def options(settings: Sequence[str]) -> list[str]:
    return [f"--set={setting}" for setting in settings]


def launch(manifest: Path, folder: Path, *settings: str) -> Command:
    return [*RUNNER, "launch", manifest, "--runs", folder / "runs", *options(settings)]


def torchrun(ranks: int, module: str, *arguments: object) -> Command:
    meeting = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *meeting, "-m", module, *arguments]


class Program:
    def __init__(self, command: Command) -> None:
        self.steps: list[tuple[float, int]] = []
        """Each step that it printed, after the time on its clock."""
        self._output: list[str] = []
        self._clock: tuple[float, float | None] = (0.0, time.monotonic())
        self._process = subprocess.Popen(
            list(map(str, command)), cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        threading.Thread(target=self._read, daemon=True).start()

    def seconds(self) -> float:
        earlier, since = self._clock
        return earlier + (0 if since is None else time.monotonic() - since)

    def reach(self, step: int) -> float:
        """Gives the time at which it did."""
        while not (times := [seconds for seconds, done in self.steps if done >= step]):
            self.require_alive()
            time.sleep(0.05)
        return times[0]

    def require_alive(self) -> None:
        if self._process.poll() is not None:
            raise RuntimeError(f"{self._process.args!r} ended:\n{''.join(self._output[-40:])}")

    def family(self) -> list[psutil.Process]:
        head = psutil.Process(self._process.pid)
        return [head, *head.children(recursive=True)]

    def suspend(self) -> None:
        self._suspended = self.family()
        for process in self._suspended:
            process.suspend()
        self._clock = (self.seconds(), None)

    def resume(self) -> None:
        self._clock = (self.seconds(), time.monotonic())
        for process in reversed(self._suspended):
            process.resume()

    def kill(self) -> None:
        if self._process.poll() is None:
            for process in self.family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._output.append(line)
            if found := _STEP.match(line):
                self.steps.append((self.seconds(), int(found[1])))


@contextlib.contextmanager
def running(command: Command) -> Iterator[Program]:
    program = Program(command)
    try:
        yield program
    finally:
        program.kill()


def seconds_per_step(commands: Sequence[Command], *, warm_up: int, seconds: float) -> list[float]:
    """Over so many seconds of each one's clock, after its first steps."""
    with contextlib.ExitStack() as stack:
        programs = []
        for command in commands:
            programs.append(program := stack.enter_context(running(command)))
            program.reach(warm_up)
            program.suspend()
        firsts = [len(program.steps) for program in programs]
        for _ in range(round(seconds / _TURN_SECONDS)):
            for program in programs:
                program.resume()
                time.sleep(_TURN_SECONDS)
                program.require_alive()
                program.suspend()
        points = [zip(*program.steps[first:], strict=True) for program, first in zip(programs, firsts, strict=True)]
        return [statistics.linear_regression(steps, times).slope for times, steps in points]


def seconds_to_step(command: Command, step: int = 1) -> float:
    with running(command) as program:
        return program.reach(step)


def seconds_to_end(command: Command) -> float:
    began = time.monotonic()
    subprocess.run(list(map(str, command)), cwd=ROOT, check=True, capture_output=True)
    return time.monotonic() - began


def compared(pairs: Sequence[tuple[float, float]]) -> str:
    """Of measurements that were taken in turn: the median of their ratios, and of each."""
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return f"{statistics.median(a / b for a, b in pairs):.2f} ({ours:.2f} s against {theirs:.2f} s)"
