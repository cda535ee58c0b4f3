"""The definition of a fault, and the moments in a run at which one can be injected."""

from __future__ import annotations

import random
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from benchmarks.faults.launches import Gate, Launch, send
from benchmarks.faults.subjects import LAYOUTS, Subject
from runner.errors import Exit

MOMENTS = {
    "start-up": [Gate("runner.train.session", "Session.__init__"), Gate("runner.checkpoint.load", "Restorer.restore")],
    "cache building": [
        Gate("runner.data.cache.features", f"FeatureCache.{name}", n) for name, n in (("add", 90), ("flush", 2))
    ],
    "a step": [Gate("runner.train.loop", f"Loop.{name}", n) for name in ("loss", "update") for n in range(2, 9)],
    "evaluation": [Gate("runner.train.loader", "Loader.held_out_batches", n) for n in (1, 2)],
    "sampling": [Gate("runner.train.sampling", "SampleRequest.generate", n) for n in (1, 2)],
    "a save": [Gate("runner.runs.checkpoints", "Checkpoint.write", n) for n in range(1, 12)],
    "pruning": [Gate("runner.storage", "Location.remove", n, naming="checkpoints/") for n in (1, 2)],
}
COMMIT_GATE = Gate("runner.storage", "Location.create_json", naming="commit.json")


class Fault(NamedTuple):
    """One kind of fault, with the parallel layouts and the storage medium that it is tried on."""

    family: str
    name: str
    inject: Callable[[Subject, random.Random], None]
    layouts: tuple[str, ...] = ("one rank", *LAYOUTS)
    medium: str = "disk"


def start_and_pause(subject: Subject, rng: random.Random, moment: str, *settings: str, **variables: str) -> Launch:
    """Start or resume the subject's run, and wait until it is paused at a random gate of this moment."""
    gate = rng.choice(MOMENTS[moment])
    if moment not in ("a save", "pruning"):
        gate = replace(gate, rank=rng.randrange(subject.ranks))
    if moment == "cache building":
        subject.store.cache.remove()
    return subject.start(gate, *settings, **variables).at_gate()


def with_two_checkpoints(subject: Subject) -> None:
    """Train the subject's run until it has at least two checkpoints."""
    if len(subject.run.checkpoints.committed()) < 2:
        launch = subject.start(Gate("runner.train.loop", "Loop.update", 7)).at_gate()
        send(signal.SIGTERM, launch.rank(0))
        launch.open_gate()
        launch.end(Exit.STOPPED)
