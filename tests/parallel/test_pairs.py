"""Checks the table of combinations in docs/scaling.md. One run covers several cells of a row.

The everyday command has one fixed run. CI adds `RUNS_PER_COMMIT` of the others, rotating by commit (see rotation.py).
The rest are marked `exhaustive`.
"""

from unittest import mock

import pytest
import torch
from helpers import (
    ROOT,
    SHORT,
    STAGE1,
    STAGE2,
    cli,
    column,
    few_clips,
    log_of,
    options,
    replays_exactly,
    tensors,
    train,
)
from rotation import commit_number, rotate

from runner.runs.store import Store

FEATURES = {
    "adamw": ["optimizer.type=adamw"],
    "adamw8bit": ["optimizer.type=adamw8bit"],
    **{compute: [f"precision.compute={compute}"] for compute in ("fp32", "bf16", "fp16")},
    "fp8": ["precision.fp8=true", "model.width=256", "model.mlp_width=64"],
    "lora": ["lora.rank=4", 'train.only=["speaker_*"]', "train.activation_checkpointing=true"],
    "frozen": ["precision.frozen=nf4"],
    "compile": ["train.compile=true"],
}
FEATURE_GROUPS = (("adamw8bit", "bf16", "fp8"), ("fp16", "lora", "frozen"), ("adamw", "fp32", "compile"))
EVERYDAY = ("type=deepspeed zero_stage=2", ("fp16", "lora", "frozen"))
RUNS_PER_COMMIT = 4
SMALL = (*SHORT, "train.global_batch=2", "train.micro_batch=1", "checkpoint.every=2", "model.blocks=1")
SMALL += ("unset=sample", "unset=eval", "optimizer.lr=1e-4")


def table():
    section = (ROOT / "docs/scaling.md").read_text().partition("## What combines")[2].partition("\n## ")[0]
    head, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in section.splitlines() if "|" in line
    )
    return {row[0]: dict(zip(head[1:], row[1:], strict=True)) for row in rows}


def runs():
    """Return every (strategy, features) run, one feature group after another, so that a commit gets some of each."""
    return [
        (strategy, tuple(feature for feature in group if cells[feature] == "yes"))
        for group in FEATURE_GROUPS
        for strategy, cells in table().items()
    ]


def runs_in_ci(commit):
    return [EVERYDAY, *rotate([run for run in runs() if run != EVERYDAY], RUNS_PER_COMMIT, commit)]


def marked_runs():
    in_ci = runs_in_ci(commit_number())
    for run in runs():
        strategy, features = run
        marks = [] if run == EVERYDAY else [pytest.mark.full if run in in_ci else pytest.mark.exhaustive]
        yield pytest.param(strategy, features, id=f"{strategy} {' '.join(features)}", marks=marks)


def settings_of(strategy, features):
    ranks = 2 if {"sequence=2", "offload=true"} & set(strategy.split()) or "compile" in features else 3
    parallel = [f"parallel.{setting}" for setting in (*strategy.split(), f"processes_per_node={ranks}")]
    return [*(setting for feature in features for setting in FEATURES[feature]), *(parallel if strategy else [])]


def low_initial_loss_scale():
    """Start with a usable loss scale. Otherwise fp16 would skip these few steps while it searches for one."""
    return mock.patch("runner.train.precision._FIRST_SCALE", 256)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder, alone = tmp_path_factory.mktemp("pairs"), {}
    small = (*SMALL, f"data.uri={few_clips(folder / 'data', 4)}", "data.held_out=0")

    def run(strategy, features):
        # The compiled group uses stage 1, because each of the critic's passes would be compiled separately.
        stage = [STAGE1] if "adamw" in features else [STAGE2, "unset=init", "objective.adversarial.critic.layers=1"]
        if not strategy:
            features = tuple(feature for feature in features if feature != "compile")
        if strategy or features not in alone:
            made = train(
                Store(folder / "runs"), *stage, *small, *settings_of(strategy, features), around=low_initial_loss_scale
            )
            return made if strategy else alone.setdefault(features, made)
        return alone[features]

    return run


def test_the_table_is_complete_and_agrees_with_runner_check():
    assert sorted(feature for group in FEATURE_GROUPS for feature in group) == sorted(FEATURES)
    for strategy, cells in table().items():
        assert list(cells) == list(FEATURES)
        for feature, verdict in cells.items():
            features = ["lora", feature] if feature == "frozen" else [feature]
            result = cli("check", STAGE1, *options("--set", settings_of(strategy, features)))
            assert result.code == {"yes": 0, "refused": 2}[verdict], (strategy, feature, result.err)
            assert verdict == "yes" or "leave nothing to compile" in result.err


def test_ci_reaches_every_run_in_any_8_consecutive_commits():
    for first in range(len(runs())):
        assert len(set(runs_in_ci(first))) == 5
        assert {run for commit in range(first, first + 8) for run in runs_in_ci(commit)} == set(runs())


@pytest.mark.parametrize(("strategy", "features"), [*marked_runs()])
def test_it_steps_saves_resumes_and_steps(start, strategy, features):
    # Sequence parallelism rounds very differently in 16 bits, so compare it with fp32 and not with another noisy run.
    exact = tuple("fp32" if feature in ("bf16", "fp16") else feature for feature in features)
    run, alone = start(strategy, features), start("", exact if "sequence" in strategy else features)
    tolerance = 1e-4 if "fp32" in features else 0.02
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), rel=tolerance)
    # In FP8 a tiny change to the weights changes all the rounding, so only the first gradient norm is comparable.
    assert column(run, "grad_norm")[0] == pytest.approx(column(alone, "grad_norm")[0], rel=2.5 * tolerance)
    before, after = tensors(run, step=2), tensors(run, step=3)
    assert not all(torch.equal(before[name], after[name]) for name in after)
    assert column(run, "skipped_steps")[-1] == 0

    assert ("compute in FP8" in log_of(run)) == ("fp8" in features)
    assert ("weights in nf4" in log_of(run)) == ("frozen" in features)
    assert any("lora_A" in name for name in after) == ("lora" in features)
    stored = dict.fromkeys(("weights", "optimizer", "ema", "index", "state"), 0)
    for entry in run.checkpoint().files.values():
        stored[entry["part"]] += entry["size"]
    assert (stored["optimizer"] < 1.2 * stored["weights"]) == ("adamw8bit" in features)
    replays_exactly(run, 2)
