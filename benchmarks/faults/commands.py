"""Faults that come from the user's own commands: a learning rate that diverges, rollbacks, forks and `gc`."""

from __future__ import annotations

import random
import re
import shlex
import signal
from functools import partial

from benchmarks.faults.launches import Gate, Launch, require, send
from benchmarks.faults.moments import COMMIT_GATE, MOMENTS, Fault, start_and_pause, with_two_checkpoints
from benchmarks.faults.subjects import Subject
from runner.errors import Exit

_IN_A_ROLLBACK = {
    "as it sets checkpoints aside": Gate("runner.storage", "Location.copy_to", 3, None),
    "as it removes checkpoints": Gate("runner.storage", "Location.remove", 2, None, naming="checkpoints/"),
    "as it supersedes metrics": Gate("runner.runs.branching", "_start_at", 1, None),
    "as its workers start": MOMENTS["start-up"][0],
}


def _kill(launch: Launch) -> None:
    send(signal.SIGKILL, *launch.family())
    launch.end(-signal.SIGKILL)


def _divergence(learning_rate: float, killed: bool, subject: Subject, rng: random.Random) -> None:
    # Start a new run, so that enough steps remain to prune every earlier checkpoint.
    subject.reset()
    with_two_checkpoints(subject)
    good = subject.run.checkpoint()
    identity, resume = good.identity, ("resume", subject.run.id, f"--set=optimizer.lr={learning_rate}")
    if killed:
        gate = Gate("runner.train.loop", "Loop.update", rng.randrange(2, 6))
        _kill(subject.command(*resume, "--allow-change", gate=gate).at_gate())
    launch = subject.command(*resume, "--allow-change")
    launch.end(Exit.FINISHED, Exit.FAILED)
    require(subject.run.checkpoint(good.step).identity == identity, "it keeps the last good checkpoint")
    if advice := re.findall(r"Roll back to it with: runner (.*)", launch.output):
        subject.command(*shlex.split(advice[-1])).end(Exit.FINISHED, saying=f"Resuming from step {good.step}.")
    require(advice, "it says how to roll back")


def _rollback(moment: str | None, subject: Subject, rng: random.Random) -> None:
    with_two_checkpoints(subject)
    step = subject.run.checkpoints.committed()[-1].step
    rollback = ("resume", subject.run.id, f"--step={step}", "--set=parallel.timeout_minutes=30")
    if moment:
        _kill(subject.command(*rollback, gate=_IN_A_ROLLBACK[moment]).at_gate())
    else:
        subject.command(*rollback).end(Exit.FINISHED, saying=f"Resuming from step {step}.")


def _fork_of_a_live_run(subject: Subject, rng: random.Random) -> None:
    with_two_checkpoints(subject)
    parent, fork = start_and_pause(subject, rng, "a step"), subject.store.run(f"fork-of-{subject.run.id}")
    forked = subject.command("fork", subject.run.id, "--run-id", fork.id, gate=MOMENTS["start-up"][0]).at_gate()
    parent.open_gate()
    parent.end(Exit.FINISHED)
    subject.command("gc").end(Exit.FINISHED)
    forked.open_gate()
    forked.end(Exit.FINISHED, saying="Resuming from step")
    require(fork.checkpoint().identity == subject.run.checkpoint().identity, "the fork ends as its parent does")
    fork.remove()


def _gc_beside(moment: str, subject: Subject, rng: random.Random) -> None:
    launch = start_and_pause(subject, rng, moment)
    before = subject.store.cache.sizes().keys() - {"clock"}
    subject.command("gc").end(Exit.FINISHED, saying="Freed")
    features = {path for path in before if path.startswith("features/")}
    require(features <= subject.store.cache.sizes().keys(), "the run's features stay")
    launch.open_gate()
    launch.end(Exit.FINISHED)


def _gc_after_a_kill(subject: Subject, rng: random.Random) -> None:
    with_two_checkpoints(subject)
    _kill(subject.start(COMMIT_GATE).at_gate())
    saved = subject.run.status()["checkpoints"]
    subject.command("gc").end(Exit.FINISHED, saying="unfinished files")
    require(len(subject.run.checkpoints.folder.names()) == len(saved), "only the unfinished checkpoint goes")
    subject.start().end(Exit.FINISHED, saying=f"Resuming from step {saved[-1]}.")


FAULTS = [
    Fault("divergence", "divergence at a learning rate of 30", partial(_divergence, 30, False)),
    Fault("divergence", "divergence, and SIGKILL in it", partial(_divergence, 30, True)),
    Fault("divergence", "divergence that overflows", partial(_divergence, 1e30, False)),
    Fault("rollback", "a rollback", partial(_rollback, None)),
    *(Fault("rollback", f"a rollback is killed {moment}", partial(_rollback, moment)) for moment in _IN_A_ROLLBACK),
    Fault("rollback", "a fork of a live run, which then prunes its checkpoint", _fork_of_a_live_run),
    *(Fault("gc", f"gc beside {moment}", partial(_gc_beside, moment)) for moment in MOMENTS),
    Fault("gc", "gc after SIGKILL in a save", _gc_after_a_kill),
]
