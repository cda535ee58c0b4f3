"""Compare the speed of whole programs on a machine whose own speed drifts.

All programs stay alive and take turns of under a second, while the others are suspended, so that the drift affects them
equally. Each has a clock that runs only during its turns. Its time per step is the slope of a line fitted to that clock
against the step numbers that it prints.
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
    """Return a `--set` option for each KEY=VALUE setting."""
    return [f"--set={setting}" for setting in settings]


def launch(manifest: Path, folder: Path, *settings: str) -> Command:
    """Return the `runner launch` command for a manifest, with its run store under `folder`."""
    return [*RUNNER, "launch", manifest, "--runs", folder / "runs", *options(settings)]


def torchrun(ranks: int, module: str, *arguments: object) -> Command:
    """Return the command that runs a module under torchrun, on this machine only."""
    rendezvous = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, "-m", module, *arguments]


class Program:
    """A subprocess that prints lines starting with "step N", with a clock that stops while it is suspended."""

    def __init__(self, command: Command) -> None:
        self.steps: list[tuple[float, int]] = []
        """(time on the program's clock, step number) for each step that it printed."""
        self._output: list[str] = []
        self._clock: tuple[float, float | None] = (0.0, time.monotonic())
        """The seconds of its earlier turns, and when the current turn began (None while suspended)."""
        self._process = subprocess.Popen(
            list(map(str, command)), cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        threading.Thread(target=self._read, daemon=True).start()

    def seconds(self) -> float:
        """Return how long the program has run, excluding the time it was suspended."""
        earlier, since = self._clock
        return earlier + (0 if since is None else time.monotonic() - since)

    def reach(self, step: int) -> float:
        """Wait until the program has printed `step` or a later one, and return the time on its clock when it did."""
        while not (times := [seconds for seconds, done in self.steps if done >= step]):
            self.require_alive()
            time.sleep(0.05)
        return times[0]

    def require_alive(self) -> None:
        if self._process.poll() is not None:
            raise RuntimeError(f"{self._process.args!r} exited:\n{''.join(self._output[-40:])}")

    def family(self) -> list[psutil.Process]:
        """Return the program's process and all of its descendants."""
        parent = psutil.Process(self._process.pid)
        return [parent, *parent.children(recursive=True)]

    def output(self) -> str:
        return "".join(self._output)

    def peak_memory(self) -> int:
        """Return the sum of each of its processes' peak resident memory, in bytes."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self.family())
        return 1024 * sum(int(size) for status in statuses for size in re.findall(r"VmHWM:\s*(\d+)", status))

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
    """Start a program, and kill it and its descendants when the block exits."""
    program = Program(command)
    try:
        yield program
    finally:
        program.kill()


def seconds_per_step(commands: Sequence[Command], *, warm_up: int, seconds: float) -> list[float]:
    """Return each command's time per step, measured in turns for `seconds` each after `warm_up` steps."""
    with contextlib.ExitStack() as stack:
        programs = []
        for command in commands:
            programs.append(program := stack.enter_context(running(command)))
            program.reach(warm_up)
            program.suspend()
        warmup_counts = [len(program.steps) for program in programs]
        for _ in range(round(seconds / _TURN_SECONDS)):
            for program in programs:
                program.resume()
                time.sleep(_TURN_SECONDS)
                program.require_alive()
                program.suspend()
        points = [
            zip(*program.steps[first:], strict=True) for program, first in zip(programs, warmup_counts, strict=True)
        ]
        return [statistics.linear_regression(steps, times).slope for times, steps in points]


def seconds_to_step(command: Command, step: int = 1) -> float:
    """Return the time from starting a command until it prints `step`."""
    with running(command) as program:
        return program.reach(step)


def seconds_to_end(command: Command) -> float:
    """Run a command to completion, and return how long it took."""
    start = time.monotonic()
    subprocess.run(list(map(str, command)), cwd=ROOT, check=True, capture_output=True)
    return time.monotonic() - start


def compared(pairs: Sequence[tuple[float, float]]) -> str:
    """Format (ours, baseline) pairs of times as the median ratio, followed by the median of each side."""
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return f"{statistics.median(a / b for a, b in pairs):.2f} ({ours:.2f} s against {theirs:.2f} s)"
