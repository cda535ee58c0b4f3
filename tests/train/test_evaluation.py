"""Held-out scores, during training and from `runner eval`."""

import json
from unittest import mock

import pytest
from helpers import cli, cli_with_workers, files_in, scored, train

HELD_OUT = ("data.held_out=0.25", "eval.every=4", "model.dropout=0.2")


def during_training(run):
    return {record["step"]: record["eval/loss"] for record in run.metrics() if "eval/loss" in record}


def test_eval_gives_the_score_of_training_and_stores_it_for_ls_and_report(store, toy, tmp_path):
    run = train(store, toy, *HELD_OUT, "objective.teacher=true")
    checkpoints, metrics, expected = files_in(run.checkpoints.folder), run.metrics(), during_training(run)
    assert [scored(run, "--step", 4)["loss"], scored(run)["loss"]] == [expected[4], expected[10]]
    live = scored(run, "--weights", "live")
    assert live["loss"] != expected[10] and live["weights"] == "live"
    assert files_in(run.checkpoints.folder) == checkpoints and run.metrics() == metrics
    assert f"{live['loss']:.4f} (step 10, live)" in cli("ls").out
    cli("report", run.id, "--out", tmp_path / "r.html")
    assert f"loss {live['loss']:.5g}" in (tmp_path / "r.html").read_text()


def test_eval_scores_all_rows_of_other_data_under_another_name(store, toy, tmp_path):
    run = train(store, toy, *HELD_OUT)
    (tmp_path / "far.csv").write_text("x\n" + "".join(f"{n}\n" for n in range(10, 17)))
    far = scored(run, "--data", tmp_path / "far.csv")
    assert far["rows"] == 7 and far["loss"] != during_training(run)[10]
    assert json.loads(cli("ls", "--json", "--metric", "eval/loss").out)[0]["value"] == during_training(run)[10]
    assert json.loads(cli("ls", "--json", "--metric", f"eval/loss@{tmp_path}/far.csv").out)[0]["value"] == far["loss"]


def test_eval_says_what_it_lacks(store, toy, tmp_path):
    run = train(store, toy)
    (tmp_path / "wrong.csv").write_text("y\n1\n")
    for arguments, remedy in {
        (): "--data",
        ("--step", 5): "4, 8, 10",
        ("--data", tmp_path / "typo"): "typo",
        ("--data", tmp_path / "wrong.csv"): '"x"',
    }.items():
        result = cli_with_workers("eval", run.id, *arguments)
        assert result.code == 2 and remedy in result.err
    assert scored(run, "--data", tmp_path / "numbers")["rows"] == 41


def test_two_phases_with_one_term_name_do_not_halve_the_loss(store, toy):
    from toy import Regression

    still, build = (*HELD_OUT, "optimizer.lr=1e-30", "train.steps=1"), Regression.__init__

    def with_two_phases(objective, *arguments):
        build(objective, *arguments)
        objective.phases["again"] = ("model",)

    one = train(store, toy, *still).metrics()[-1]
    with mock.patch.object(Regression, "__init__", with_two_phases):
        two = train(store, toy, *still).metrics()[-1]
    assert two["eval/loss"] == pytest.approx(one["eval/loss"]) == two["eval/loss/again/error"]


def test_status_names_the_best_checkpoints_metric_and_value(store, toy):
    run = train(store, toy, *HELD_OUT, "checkpoint.best=loss")
    value, step = min((value, step) for step, value in during_training(run).items())
    assert f"{step}, with loss {value:.5g}" in cli("status", run.id).out
