"""A diverging run must not lose its good checkpoints, commit bad ones, or count as finished."""

import contextlib
import json
import math
import random
from functools import partial
from unittest import mock

import pytest
from helpers import (
    advised,
    cli,
    cli_with_workers,
    column,
    log_of,
    output_of,
    results,
    resume,
    rows_read,
    tensors,
    train,
)

from runner.errors import Exit, UserError

SGD = ("optimizer.type=sgd", "optimizer.lr=0.05", "optimizer.clip_norm=1e30", "schedule.type=constant")
OFTEN = ("train.steps=60", "checkpoint.every=2", "checkpoint.keep=2")
FSDP = pytest.param(("parallel.type=fsdp", "parallel.processes_per_node=2"), id="fsdp", marks=pytest.mark.full)


def test_the_checkpoint_from_before_a_blow_up_is_kept_and_the_advice_rolls_back_to_it(store, toy):
    uninterrupted, run = train(store, toy, *SGD, *OFTEN), train(store, toy, *SGD, *OFTEN, stop_after=20)
    failed = cli_with_workers("resume", run.id, "--set", "optimizer.lr=30", "--allow-change")
    assert failed.code == Exit.FAILED and 20 in run.status()["checkpoints"]
    assert "The checkpoint of step 20 predates that" in failed.err
    assert "The checkpoint of step 20" in cli("status", run.id).out
    assert cli_with_workers(*advised(failed.err, "resume")).code == 0
    assert results(run) == results(uninterrupted) and run.status()["checkpoints"] == [58, 60]


def test_a_blow_up_that_stays_finite_is_remembered_through_a_resume(store, toy):
    run = train(store, toy, *OFTEN, stop_after=20)
    resume(run, "optimizer.lr=30", allow_change=True, stop_after=30)
    finished = cli_with_workers("resume", run.id)
    assert run.status()["checkpoints"] == [20, 58, 60] and "The checkpoint of step 20" in finished.err

    other = train(store, toy, *OFTEN, "checkpoint.keep_before_divergence=false", stop_after=20)
    assert resume(other, "optimizer.lr=30", allow_change=True).status()["checkpoints"] == [58, 60]


def test_with_keep_1_the_last_good_checkpoint_outlives_the_first_bad_one(store, toy):
    run = train(store, toy, "checkpoint.every=1", "checkpoint.keep=1", "train.steps=30", "log.every=50", stop_after=15)
    assert resume(run, "optimizer.lr=30", allow_change=True).status()["checkpoints"] == [15, 30]


def test_a_transient_spike_protects_no_checkpoint(store, toy):
    run = train(store, toy, *OFTEN, "objective.spike_steps=[15]")
    assert run.status()["checkpoints"] == [58, 60] and "blew up" not in output_of("status", run.id)


@pytest.mark.parametrize(
    ("loss", "blow_ups"),
    [
        (lambda step, noise: 5 / step**0.3 * (1 + 0.1 * noise), []),
        (lambda step, noise: 0.1 * math.exp(0.5 * noise), []),
        (lambda step, noise: -3 - step / 100 + 0.1 * noise, []),
        (lambda step, noise: 0.0, []),
        (lambda step, noise: 2.2 + 0.1 * noise if step < 300 else 2000, [300]),
        (lambda step, noise: 2.2 if step < 300 else math.nan, [300]),
        (lambda step, noise: 2.0 + max(0, step - 300) / 20.5, [342]),
    ],
    ids=["falling", "noisy", "negative", "zero", "jump", "nan", "slow rise"],
)
def test_which_curves_have_blown_up(loss, blow_ups):
    from runner.runs.divergence import DivergenceDetector

    detector, rng = DivergenceDetector(), random.Random(0)
    for step in range(1, 600):
        detector.observe(step, loss(step, rng.gauss()))
        detector = DivergenceDetector.load(json.loads(json.dumps(detector.state(), allow_nan=False)))
    assert detector.ongoing[:1] == blow_ups


@pytest.mark.parametrize("layout", [pytest.param((), id="one"), FSDP])
def test_weights_that_are_not_finite_are_never_committed(store, toy, layout):
    run = train(store, toy, *layout, "checkpoint.every=1", stop_after=4)
    resume(run, "optimizer.lr=1e308", allow_change=True, expect=Exit.FAILED)
    assert "not finite" in run.status()["message"] and run.checkpoints.folder.names()[-1] == "step-00000004"
    assert all(tensor.isfinite().all() for tensor in tensors(run).values())


@pytest.mark.parametrize("setting", ["optimizer.lr=1e308", "objective.nonfinite_steps=[1, 2, 3]"])
def test_a_run_that_has_learned_nothing_has_failed(store, toy, setting):
    result = cli_with_workers("launch", toy, "--run-id", "r", "--set", "train.steps=3", "--set", setting)
    assert result.code == Exit.FAILED and store.find("r").status()["checkpoints"] == []


def test_a_skipped_step_lists_its_rows_and_is_counted(store, toy):
    with rows_read() as rows:
        train(store, toy, "train.steps=2")
    result = cli_with_workers(
        "launch", toy, "--run-id", "r", "--set", "objective.nonfinite_steps=[2, 7]", "--set", "log.every=5"
    )
    listed = result.out.partition("Step 2 was skipped: its loss is not finite")[2].splitlines()[1:13]
    assert [int(line.split()[-1]) for line in listed] == [row + 2 for row in rows[12:24]]
    assert "r finished at step 10, with 2 steps skipped." in result.out
    assert "skipped      2 steps" in cli("status", "r").out
    assert json.loads(cli("status", "r", "--json").out)["skipped_steps"] == 2


@contextlib.contextmanager
def data_vanishes(step, position):
    from toy import Regression

    prepare = Regression.prepare

    def failing(objective, batch, micro_batch, draws):
        if micro_batch.step + 1 == step and position in micro_batch.positions:
            raise UserError("The data has vanished.")
        return prepare(objective, batch, micro_batch, draws)

    with mock.patch.object(Regression, "prepare", failing):
        yield


@pytest.mark.parametrize(
    "layout",
    [
        (),
        ("data.workers=1",),
        ("parallel.processes_per_node=2",),
        FSDP,
    ],
    ids=["one", "loader", "ddp", "fsdp"],
)
def test_a_failure_between_steps_saves_first(store, toy, layout):
    run = train(store, toy, *layout, around=partial(data_vanishes, 8, 11), expect=Exit.BAD_INPUT)
    assert run.status()["checkpoints"] == [4, 7] and run.status()["message"].endswith("The data has vanished.")
    assert "Traceback" not in log_of(run)
    assert results(resume(run)) == results(train(store, toy, *layout))


def test_a_failure_within_a_step_saves_nothing(store, toy, monkeypatch):
    monkeypatch.setattr("toy.ZeroDivisionError", UserError, raising=False)
    run = train(store, toy, "objective.crash_step=7", expect=Exit.BAD_INPUT)
    assert run.status()["checkpoints"] == [4] and column(run, "step")[-1] == 6


def test_milestones_are_saved_and_kept_and_all_keeps_all(store, toy):
    run = train(store, toy, "train.steps=30", "checkpoint.keep=1", "checkpoint.keep_every=9")
    assert run.status()["checkpoints"] == [9, 18, 27, 30]
    assert train(store, toy, "train.steps=18", "checkpoint.keep=all").status()["checkpoints"] == [4, 8, 12, 16, 18]
