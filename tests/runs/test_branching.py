"""Rollback, forks, and which checkpoint of a parent a run starts from."""

import shutil
import time

import pytest
import torch
from helpers import (
    ROOT,
    advised,
    cli,
    cli_with_workers,
    column,
    files_in,
    results,
    resume,
    scored,
    status_of,
    tensors,
    train,
)

from runner.errors import Exit
from runner.launch.submit import plan_fork
from runner.runs import branching
from runner.runs.store import Store

ALL = ("model.dropout=0.2", "checkpoint.every=2", "checkpoint.keep=5")


def test_a_rollback_repeats_the_run_bit_for_bit(store, toy):
    run = train(store, toy, *ALL)
    uninterrupted, result = results(run), cli_with_workers("resume", run.id, "--step", 4)
    assert result.code == 0 and "Resuming from step 4." in result.out and results(run) == uninterrupted


def test_a_rollback_supersedes_later_steps_and_its_advice_gets_them_back(store, toy):
    run = train(store, toy, *ALL, "data.held_out=0.2")
    before = results(run)
    scored(run)
    assert status_of(run)["evaluations"]
    result = cli_with_workers("resume", run.id, "--step=4", "--set=train.steps=7", "--allow-change")
    assert result.code == 0 and run.status()["checkpoints"] == [2, 4, 6, 7] and column(run, "step") == [*range(1, 8)]
    assert status_of(run)["evaluations"] == []
    assert cli_with_workers(*advised(result.out, "fork"), "--run-id", "back").code == 0
    assert results(store.find("back")) == before


def test_a_resume_after_an_interrupted_rollback_continues_from_the_earlier_step(store, toy):
    run = train(store, toy, *ALL)
    resume(run, "optimizer.lr=0.02", step=4, allow_change=True, stop_after=5)
    assert run.status()["checkpoints"] == [2, 4, 5] and run.status()["step"] == 5
    assert "Resuming from step 5." in cli_with_workers("resume", run.id).out


@pytest.mark.parametrize("verb", ["resume", "fork"])
def test_a_step_that_is_missing_or_corrupt_is_refused_and_nothing_is_lost(store, toy, verb):
    run = train(store, toy, *ALL)
    checkpoint = run.checkpoint(4)
    weights = next(name for name, entry in checkpoint.files.items() if entry["part"] == "weights")
    (checkpoint.folder / weights).write((checkpoint.folder / weights).read()[:-1] + b"!")
    before = files_in(run.folder)
    missing, corrupt = (cli_with_workers(verb, run.id, "--step", step) for step in (5, 4))
    assert missing.code == 2 and "2, 4, 6, 8, 10" in missing.err
    assert corrupt.code == 2 and weights in corrupt.err
    assert files_in(run.folder) == before and len(store.runs()) == 1


def test_a_fork_repeats_its_parent_bit_for_bit_and_never_touches_or_needs_it(store, toy):
    parent = train(store, toy, *ALL, "objective.teacher=true", run_id="parent")
    before, uninterrupted = files_in(parent.folder), results(parent)
    assert cli_with_workers("fork", "parent", "--step", 4, "--run-id", "same").code == 0
    assert cli_with_workers("fork", "parent", "--step", 4, "--run-id", "other", "--set", "optimizer.lr=0.1").code == 0
    same, other = store.find("same"), store.find("other")
    assert results(same) == uninterrupted and files_in(parent.folder) == before
    assert column(other, "loss")[:5] == column(same, "loss")[:5] and column(other, "loss")[5] != column(same, "loss")[5]
    assert "parent, step 4" in cli("status", "same").out

    assert cli("rm", "parent").code == 0 and cli("gc").code == 0
    assert results(resume(same, step=4)) == uninterrupted


def test_a_fork_is_not_lost_while_it_copies(store, toy, monkeypatch):
    parent, copy, states = train(store, toy), branching.copy_into_fork, []

    def slowly(parent, step, attempt):
        time.sleep(3)
        states.append(attempt.health().state)
        copy(parent, step, attempt)

    monkeypatch.setattr(branching, "copy_into_fork", slowly)
    monkeypatch.setattr("runner.runs.attempt.HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr("runner.runs.attempt.STALE_SECONDS", 2)
    assert plan_fork(parent, parent.latest().spec, store).open_attempt(None).claim() and states == ["pending"]


def test_a_fork_goes_to_another_store_and_refuses_another_model(store, toy, tmp_path):
    parent = train(store, toy, *ALL)
    refused = cli("fork", parent.id, "--set", "model.width=9")
    assert refused.code == 2 and "model.width" in refused.err and len(store.runs()) == 1
    assert cli_with_workers("fork", parent.folder, "--step=2", "--run-id=f", "--runs", tmp_path / "other").code == 0
    assert results(Store(tmp_path / "other").find("f")) == results(parent)


def test_a_run_of_format_1_is_forked_rolled_back_and_survives_gc(store):
    shutil.copytree(ROOT / "tests/stored/format-1", store.run("old").folder.uri)
    alone = ("--set=parallel.type=ddp", "--set=parallel.processes_per_node=1")
    assert cli("gc").code == 0 and cli_with_workers("fork", "old", "--run-id=new", *alone).code == 0
    assert cli_with_workers("resume", "old", "--step=2", *alone).code == 0
    assert results(store.find("new")) == results(store.find("old"))


def test_init_step_picks_the_parents_checkpoint(store, toy, tmp_path):
    parent, no_training = train(store, toy, run_id="parent"), ("optimizer.lr=1e-30", "train.steps=1")
    child = train(store, toy, "init.from=parent", "init.step=4", *no_training)
    torch.testing.assert_close(tensors(child), tensors(parent, step=4))
    missing = cli("launch", toy, "--set", "init.from=parent", "--set", "init.step=5")
    assert missing.code == 2 and "init.step" in missing.err and "4, 8, 10" in missing.err

    (later := tmp_path / "later.toml").write_text('extends = "toy.toml"\ninit = {from = "toy.toml", step = 8}')
    torch.testing.assert_close(tensors(train(store, later, *no_training)), tensors(parent, step=8))
    assert "checkpoint.keep_every = 7" in cli("check", later, "--set", "init.step=7").err


def test_changed_data_is_reported_even_when_it_is_allowed(store, toy, tmp_path):
    run = train(store, toy, stop_after=4)
    with (tmp_path / "numbers/metadata.csv").open("a") as table:
        table.write("7\n")
    result = cli_with_workers("resume", run.id, "--set", "optimizer.lr=0.02", "--allow-change")
    assert result.code == 0 and "41 rows became 42" in result.out
    assert "41 rows became 42" in cli("logs", run.id).out


def test_an_identical_copy_of_the_data_needs_no_flag_and_an_altered_one_does(store, toy, tmp_path):
    uninterrupted, run = train(store, toy), train(store, toy, stop_after=4)
    (tmp_path / "numbers").rename(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", tmp_path / "altered")
    (tmp_path / "altered/metadata.csv").write_text((tmp_path / "moved/metadata.csv").read_text().replace("-2", "-3"))
    refused = cli("resume", run.id, "--set", f"data.uri={tmp_path}/altered")
    assert refused.code == Exit.BAD_INPUT and "--allow-change" in refused.err
    assert results(resume(run, f"data.uri={tmp_path}/moved")) == results(uninterrupted)
