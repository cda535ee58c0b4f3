"""Compares a compiled run's time to its first step on resume in a new container with that at its first start.

No container is started. Each start gets an empty home, temporary and cache folder instead, and keeps only the run
store, as a replaced pod does. The model is the TTS demo's, unchanged, and its features are cached beforehand.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import racing
from benchmarks.racing import RUNNER, TTS
from runner.storage import Location

_STEPS = 3
_REPEATS = 3


def first_step(folder: Path, repeats: int = _REPEATS) -> Iterator[str]:
    """Yield the ratio of the two times, and the size of the compile cache in the run store."""
    racing.seconds_to_end([*RUNNER, "prepare", TTS, "--runs", folder / "runs"])
    pairs, run = [], folder / "runs/compiled"
    settings = ("train.compile=true", f"train.steps={_STEPS}", "log.every=1", "unset=sample", "unset=eval")
    for _ in range(repeats):
        shutil.rmtree(run, ignore_errors=True)
        launch = [*racing.launch(TTS, folder, *settings), "--run-id", run.name]
        with racing.running(_in_new_container(folder, launch)) as program:
            first = program.reach(1)
            racing.seconds_to_end([*RUNNER, "wait", run])
        size = sum(Location.of(run / "compiled").sizes().values())
        resume = [*RUNNER, "resume", run, f"--set=train.steps={1000 * _STEPS}"]
        pairs.append((racing.seconds_to_step(_in_new_container(folder, resume), _STEPS + 1), first))
    yield f"First step of a compiled run on resume: {racing.compared(pairs)}, with {size / 1e6:.1f} MB in the run store"


def _in_new_container(folder: Path, command: racing.Command) -> racing.Command:
    """Return the command with empty folders in place of all those in which torch, Triton or a compiler cache files."""
    empty = tempfile.mkdtemp(dir=folder)
    unset = [f"--unset={name}" for name in os.environ if name.startswith(("TORCHINDUCTOR_", "TRITON_", "XDG_"))]
    return ["env", *unset, f"HOME={empty}", f"TMPDIR={empty}", *command]
