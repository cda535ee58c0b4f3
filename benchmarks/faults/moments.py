"""What a fault is, and the moments in a run at which one can strike."""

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
        Gate("runner.data.cache.features", f"Shelf.{name}", n) for name, n in (("add", 90), ("flush", 2))
    ],
    "a step": [Gate("runner.train.loop", f"Loop.{name}", n) for name in ("loss", "update") for n in range(2, 9)],
    "evaluation": [Gate("runner.train.loader", "Loader.held_out_work", n) for n in (1, 2)],
    "sampling": [Gate("runner.train.sampling", "Request.generate", n) for n in (1, 2)],
    "a save": [Gate("runner.runs.checkpoints", "Checkpoint.write", n) for n in range(1, 12)],
    "pruning": [Gate("runner.storage", "Location.remove", n, naming="checkpoints/") for n in (1, 2)],
}


class Fault(NamedTuple):
    family: str
    name: str
    do: Callable[[Subject, random.Random], None]
    layouts: tuple[str, ...] = ("one rank", *LAYOUTS)
    medium: str = "disk"


def held(subject: Subject, chance: random.Random, moment: str, *settings: str, **variables: str) -> Launch:
    gate = chance.choice(MOMENTS[moment])
    if moment not in ("a save", "pruning"):
        gate = replace(gate, rank=chance.randrange(subject.ranks))
    if moment == "cache building":
        subject.store.cache.remove()
    return subject.start(gate, *settings, **variables).at_gate()


def with_two_checkpoints(subject: Subject) -> None:
    if len(subject.run.checkpoints.committed()) < 2:
        launch = subject.start(Gate("runner.train.loop", "Loop.update", 7)).at_gate()
        send(signal.SIGTERM, launch.rank(0))
        launch.open_gate()
        launch.end(Exit.STOPPED)
