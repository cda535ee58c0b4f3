"""Compares memory use and resume time after 10,000 steps with those after 1,000. Every step is logged."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks import racing
from benchmarks.racing import RUNNER, TTS

TINY_TTS = ("model.width=16", "model.blocks=1", "model.heads=2", "train.global_batch=2", "train.micro_batch=2")
_STEPS = (1000, 10_000)


def growth(folder: Path) -> Iterator[str]:
    """Yield one result line for memory use and one for resume time."""

    def command(steps: int) -> racing.Command:
        settings = (*TINY_TTS, f"train.steps={steps}", "log.every=1", "checkpoint.every=500", "eval.every=500")
        return [*racing.launch(TTS, folder, *settings), "--run-id", steps]

    def resuming(steps: int) -> float:
        shutil.copytree(folder / f"runs/{steps}", copy := folder / "runs/copy")
        seconds = racing.seconds_to_step([*RUNNER, "resume", copy, "--set=train.steps=20000"], steps + 1)
        shutil.rmtree(copy)
        return seconds

    racing.seconds_to_end(command(_STEPS[0]))
    memory = []
    with racing.running(command(_STEPS[1] + 100)) as program:
        for steps in _STEPS:
            program.reach(steps - 50)
            memory.append(sum(process.memory_full_info().pss for process in program.family()) / 2**20)
        program.reach(_STEPS[1] + 100)
        racing.seconds_to_end([*RUNNER, "wait", folder / f"runs/{_STEPS[1] + 100}"])
    yield f"Memory of all processes: {memory[1] / memory[0]:.3f} ({memory[1]:.0f} MiB against {memory[0]:.0f} MiB)"
    yield f"Time to resume: {racing.compared([(resuming(_STEPS[1] + 100), resuming(_STEPS[0])) for _ in range(3)])}"
