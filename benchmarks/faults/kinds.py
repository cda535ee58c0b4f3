"""The faults. Each one starts its run, does the damage at some moment, and checks what the docs guarantee."""

from __future__ import annotations

import contextlib
import itertools
import random
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.faults import commands
from benchmarks.faults.launches import HERE, Gate, Launch, require, send, until
from benchmarks.faults.moments import COMMIT_GATE, MOMENTS, Fault, start_and_pause, with_two_checkpoints
from benchmarks.faults.subjects import LAYOUTS, Subject
from runner.errors import Exit
from runner.runs.attempt import STALE_SECONDS

_HANGS = {
    "data loading": (Gate("runner.train.loader", "Loader._micro_batches", 4), "loading the data of step"),
    "a collective": (Gate("runner.distributed.world", "World.sum_on_device"), "in the update of step"),
    "a forward pass": (Gate("runner.recipes.tts.model", "SwiGLU.forward"), "in the forward pass of step"),
}
_DEADLINE_SECONDS = 12
_DEADLINE = f"parallel.timeout_minutes={_DEADLINE_SECONDS / 60}"


def _require_clean_stop(subject: Subject, launch: Launch) -> None:
    if launch.end(Exit.STOPPED, Exit.FINISHED) == Exit.STOPPED:
        status = subject.run.status()
        stepped = any(line.startswith("step ") for line in launch.output.splitlines())
        require(not stepped or status["step"] == status["checkpoints"][-1], "it saves its last step")
    require("Traceback" not in launch.output, "it shows no traceback")


def _signal(number: int, target: str, moment: str, subject: Subject, rng: random.Random) -> None:
    restarts = rng.randrange(2) if number == signal.SIGKILL else 0
    launch = start_and_pause(subject, rng, moment, f"launch.max_restarts={restarts}")
    rank = launch.rank(rng.randrange(subject.ranks))
    targets = {"the launcher": [launch.launcher], "one rank": [rank], "a loader": rank.children()[:1]}
    send(number, *targets.get(target, launch.family()))
    time.sleep(1.2)
    launch.open_gate()
    if number != signal.SIGKILL:
        _require_clean_stop(subject, launch)
    elif target in ("the launcher", "the group"):
        launch.end(-number)
    else:
        launch.end(Exit.FINISHED if restarts else Exit.FAILED, saying="illed" if target == "one rank" else "DataLoader")


def _stop_in_a_save(seconds: float, again: int | None, subject: Subject, rng: random.Random) -> None:
    launch = start_and_pause(subject, rng, "a save")
    send(signal.SIGTERM, *launch.family())
    time.sleep(seconds)
    if again:
        send(again, *launch.family())
        time.sleep(seconds)
    launch.open_gate()
    _require_clean_stop(subject, launch)
    require(subject.run.checkpoints.committed(), "the save is finished")


def _full_disk(moment: str, subject: Subject, rng: random.Random) -> None:
    launch, filler = start_and_pause(subject, rng, moment), Path(subject.store.folder.uri, "filler")
    with filler.open("wb", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(4096))
    launch.open_gate()
    try:
        launch.end(Exit.FAILED, saying="No space left on device")
        require("No space left" in subject.run.status()["message"], "its status names the full disk")
        require("Traceback" not in launch.output, "it shows no traceback")
    finally:
        filler.unlink()


def _bad_store(setting: str, value: float, seconds: int, moment: str, subject: Subject, rng: random.Random) -> None:
    launch = start_and_pause(subject, rng, moment)
    setattr(subject.relay, setting, value)
    launch.open_gate()
    time.sleep(seconds)
    setattr(subject.relay, setting, 0)
    launch.end(Exit.FINISHED)
    require("Traceback" not in launch.output, "it shows no traceback")


def _corrupt_file(how: str, file: Path) -> None:
    data = bytearray(file.read_bytes())
    if how == "missing":
        file.unlink()
    elif how == "truncated":
        file.write_bytes(data[: len(data) // 2])
    else:
        data[len(data) // 2] ^= 1
        file.write_bytes(data)


def _corrupt_checkpoint(how: str, subject: Subject, rng: random.Random) -> None:
    with_two_checkpoints(subject)
    newest, earlier, *_ = subject.run.checkpoints.committed()
    _corrupt_file(how, file := Path(newest.folder.uri, rng.choice(sorted(newest.files))))
    launch = subject.start()
    launch.end(Exit.FINISHED, saying=f"Resuming from step {earlier.step}.")
    require(file.name in launch.output, "it names the file")


def _no_valid_checkpoint(how: str, subject: Subject, rng: random.Random) -> None:
    with_two_checkpoints(subject)
    files = [Path(c.folder.uri, rng.choice(sorted(c.files))) for c in subject.run.checkpoints.committed()]
    originals = {file: file.read_bytes() for file in files}
    for file in files:
        _corrupt_file(how, file)
    subject.start().end(Exit.BAD_INPUT, saying="has no valid checkpoint")
    for file, data in originals.items():
        file.write_bytes(data)


def _two_resumes(subject: Subject, rng: random.Random) -> None:
    with_two_checkpoints(subject)
    both = [subject.start(MOMENTS["start-up"][0]) for _ in range(2)]
    until(lambda: any(launch.has_ended for launch in both), 120, "one of them is refused")
    winner, loser = sorted(both, key=lambda launch: launch.has_ended)
    loser.end(Exit.BAD_INPUT, saying=subject.run.id)
    winner.open_gate()
    winner.end(Exit.FINISHED)


def _require_lost(subject: Subject) -> None:
    until(lambda: subject.run.status()["state"] == "lost", 80, "it counts as lost")


def _old_attempt_wakes(gate: Gate, subject: Subject, rng: random.Random) -> None:
    old = subject.start(gate, FAULT_ELSEWHERE="1").at_gate()
    send(signal.SIGSTOP, *(family := old.family()))
    _require_lost(subject)
    new = subject.start(replace(COMMIT_GATE, call=2)).at_gate()
    old.open_gate()
    send(signal.SIGCONT, *family)
    until(lambda: len(old.family()) < 3, 120, "the old attempt gives up")
    for checkpoint in subject.run.checkpoints.committed():
        for name in checkpoint.files:
            checkpoint.read(name)
    new.open_gate()
    new.end(Exit.FINISHED)
    old.end(Exit.FINISHED)


def _shared_stage(subject: Subject, rng: random.Random) -> None:
    subject.reset()
    settings = [f"--set-all={setting}" for setting in LAYOUTS[subject.layout]]
    for launch in [subject.command("launch", HERE / "later_stage.toml", *settings) for _ in range(2)]:
        launch.end(Exit.FINISHED)
    runs = [run for run in subject.store.runs() if run.id.startswith(("run-", "later-stage-"))]
    stages = [run for run in runs if run.id.startswith("run-")]
    require([len(stage.attempts()) for stage in stages] == [1], "the stage trains once")
    require(len({run.checkpoint().identity for run in runs}) == 2, "both later stages end alike")
    # The shared stage replaces the subject's run, so that it is compared with the uninterrupted one.
    subject.run = stages[0]
    for run in runs:
        if run is not stages[0]:
            run.remove()


def _suspended(subject: Subject, rng: random.Random) -> None:
    launch = start_and_pause(subject, rng, "a step")
    send(signal.SIGSTOP, *launch.family())
    time.sleep(STALE_SECONDS + 2)
    subject.command("status", subject.run.id).end(Exit.FINISHED, saying="suspended")
    subject.start().end(Exit.BAD_INPUT, saying="suspended")
    launch.open_gate()
    subject.command("stop", subject.run.id).end(Exit.FINISHED)
    send(signal.SIGCONT, launch.launcher)
    _require_clean_stop(subject, launch)


def _data_vanishes(subject: Subject, rng: random.Random) -> None:
    gate = replace(_HANGS["data loading"][0], action="lose a file", rank=rng.randrange(subject.ranks))
    subject.start(gate).at_gate().end(Exit.FAILED, saying="vanished.wav")
    status = subject.run.status()
    require(status["checkpoints"][-1:] == [status["step"]], "it saves its last step")


def _other_clock(skew: int, subject: Subject, rng: random.Random) -> None:
    launch = start_and_pause(subject, rng, "a step", FAULT_CLOCK=str(skew))
    subject.start().end(Exit.BAD_INPUT, saying="is running")
    send(signal.SIGKILL, *launch.family())
    launch.end(-signal.SIGKILL)
    _require_lost(subject)


def _hang(where: str, subject: Subject, rng: random.Random) -> None:
    gate, doing = _HANGS.get(where) or (_HANGS["a collective"][0], "(it is suspended)")
    rank = rng.randrange(subject.ranks)
    # A resume begins with its checkpoint's evaluation and samples, if they are due, and would hang in those.
    step = max((checkpoint.step for checkpoint in subject.run.checkpoints.committed()), default=1)
    if where in ("a collective", "a forward pass") and step % 4 == 0:
        doing = "evaluating step"
    elif where == "a forward pass" and step % 5 == 0:
        doing = "sampling at step"
    launch = subject.start(replace(gate, rank=rank), _DEADLINE, "launch.max_restarts=1").at_gate()
    if where not in _HANGS:
        send(signal.SIGSTOP, launch.rank(rank))
    until(lambda: "restart 1 of 1" in launch.output, _DEADLINE_SECONDS + 20, "it is ended")
    launch.end(Exit.FINISHED, saying=f"Rank {rank} hangs")
    require(doing in launch.output, f'it says "{doing}"')


def _slow_sampling(subject: Subject, rng: random.Random) -> None:
    gate = replace(MOMENTS["sampling"][0], action="slow down", rank=rng.randrange(subject.ranks))
    subject.start(gate, _DEADLINE).at_gate().end(Exit.FINISHED)


def _out_of_memory(moment: str, setting: str, subject: Subject, rng: random.Random) -> None:
    gate = replace(rng.choice(MOMENTS[moment]), action="allocate", rank=rng.randrange(subject.ranks))
    subject.start(gate, "launch.max_restarts=1").at_gate().end(Exit.FAILED, saying=setting)


def _signals() -> list[Fault]:
    faults = []
    numbers, targets = (signal.SIGTERM, signal.SIGINT, signal.SIGKILL), ("the launcher", "one rank", "the group")
    for number, target, moment in itertools.product(numbers, (*targets, "a loader"), MOMENTS):
        fault = Fault(number.name, f"{number.name} to {target} in {moment}", partial(_signal, number, target, moment))
        if target != "a loader":
            faults.append(fault)
        elif moment not in ("start-up", "cache building"):
            faults.append(fault._replace(layouts=("one rank", "ddp")))
    return faults


_STORES = {"is slow": ("delay", 0.3, 15), "gives errors": ("errors", 0.3, 15), "is away": ("away", True, 62)}
_CORRUPTIONS = ("truncated", "altered", "missing")
FAULTS = [
    *_signals(),
    *(
        Fault("a stop in a save", f"a second {number.name} in a save", partial(_stop_in_a_save, 1.5, number))
        for number in (signal.SIGTERM, signal.SIGINT)
    ),
    Fault("a stop in a save", "a save of 35 seconds", partial(_stop_in_a_save, 35, None)),
    *(
        Fault("a full disk", f"a full disk in {moment}", partial(_full_disk, moment), medium="small disk")
        for moment in ("cache building", "a step", "sampling", "a save")
    ),
    *(
        Fault("S3", f"S3 {how} in {moment}", partial(_bad_store, *_STORES[how], moment), ("one rank", "fsdp"), "s3")
        for how in _STORES
        for moment in ("a step", "a save")
    ),
    *(Fault("damage", f"one file {how}", partial(_corrupt_checkpoint, how)) for how in _CORRUPTIONS),
    *(Fault("damage", f"a file of every checkpoint {how}", partial(_no_valid_checkpoint, how)) for how in _CORRUPTIONS),
    Fault("rivals", "two resumes", _two_resumes),
    Fault("rivals", "two launches that need one stage", _shared_stage, ("one rank",)),
    Fault("rivals", "an old attempt wakes in a step", partial(_old_attempt_wakes, MOMENTS["a step"][-3])),
    Fault("rivals", "an old attempt wakes as it commits", partial(_old_attempt_wakes, COMMIT_GATE)),
    *(Fault("clocks", f"a clock that is {s} seconds off", partial(_other_clock, s)) for s in (-3600, 3600)),
    *(Fault("hangs", f"a hang in {where}", partial(_hang, where), ("ddp", "fsdp")) for where in (*_HANGS, "a rank")),
    Fault("hangs", "slow sampling", _slow_sampling),
    Fault("memory", "out of memory in a step", partial(_out_of_memory, "a step", "train.micro_batch")),
    Fault("memory", "out of memory in sampling", partial(_out_of_memory, "sampling", "unset=sample")),
    Fault("suspension", "a run that is suspended for over a minute", _suspended),
    Fault("vanished data", "a data file vanishes", _data_vanishes),
    *commands.FAULTS,
]
