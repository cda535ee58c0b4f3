"""The training loop, on the toy recipe and in this process."""

import math

import pytest
import torch
from helpers import cli, column, log_of, results, resume, rows_read, tensors, train

from runner.checkpoint.init_weights import of_network
from runner.errors import Exit
from runner.manifest.resolve import resolve
from runner.models.precision import PrecisionPolicy
from runner.models.random_init import build_network
from runner.plugin import Draws, MicroBatch
from runner.plugin.config.manifest import Train
from runner.train.precision import LossScaler


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_the_loop_equals_a_plain_one(store, toy, optimizer):
    settings = [f"optimizer.type={optimizer}", "optimizer.clip_norm=0.5", "optimizer.weight_decay=0.1"]
    settings += ['optimizer.groups.head={match=["head.*"], lr=0.05, weight_decay=0}']
    settings += ["schedule.type=cosine", "schedule.warmup_steps=2"]
    with rows_read() as rows:
        run, manifest = train(store, toy, *settings), resolve(toy, settings).manifest
    assert sorted(rows[:41]) == sorted(rows[41:82]) == list(range(41))

    network, objective = build_network(manifest, "model"), manifest.objective.build(manifest)
    rest = [p for name, p in network.named_parameters() if not name.startswith("head.")]
    groups = [
        {"params": rest, "weight_decay": 0.1},
        {"params": network.head.parameters(), "lr": 0.05, "weight_decay": 0},
    ]
    plain = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer](groups, lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        plain, lambda n: n / 2 if n < 2 else (1 + math.cos(math.pi * (n - 2) / 8)) / 2
    )
    ema = {name: value.clone() for name, value in network.state_dict().items()}
    expected = []
    for step in range(10):
        micro_batch = MicroBatch(step, 10, 0, range(12))
        batch = [torch.tensor([row / 10 - 2]) for row in rows[12 * step : 12 * step + 12]]
        inputs, counts = objective.prepare(batch, micro_batch, Draws(0, micro_batch))
        loss = objective.loss("fit", {"model": network}, inputs, {})["error"].sum / counts["error"]
        plain.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        expected.append([loss.item(), norm.item(), *schedule.get_last_lr()])
        plain.step()
        schedule.step()
        decay = min(0.9, (1 + step) / (10 + step))
        ema = {name: decay * ema[name] + (1 - decay) * value for name, value in network.state_dict().items()}

    assert max(norm for _, norm, *_ in expected) > 0.5
    logged = [[record[key] for key in ("loss", "grad_norm", "lr", "lr/head")] for record in run.metrics()]
    torch.testing.assert_close(logged, expected, atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(of_network("model", tensors(run)), network.state_dict())
    torch.testing.assert_close(of_network("model", tensors(run, "ema")), ema)


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("precision.compute=fp16",),
        ("precision.compute=bf16",),
        ("optimizer.type=sgd", "optimizer.momentum=0.9"),
        ("optimizer.type=adafactor",),
    ],
)
def test_a_run_stopped_at_every_other_step_equals_an_uninterrupted_one(store, toy, settings):
    settings += ("model.dropout=0.3", "data.held_out=0.2", "eval.every=2", "objective.nonfinite_steps=[6, 7]")
    interrupted = train(store, toy, *settings, stop_after=2)
    for step in (4, 6, 8):
        assert resume(interrupted, stop_after=step).checkpoint().step == interrupted.status()["step"] == step
    assert results(resume(interrupted)) == results(train(store, toy, *settings))


def test_loader_processes_and_evaluation_disturb_nothing(store, toy):
    base = ("model.dropout=0.3", "data.held_out=0.2")
    plain, busy = train(store, toy, *base), train(store, toy, *base, "data.workers=2", "eval.every=1")
    assert results(plain)[0] == results(busy)[0]
    assert column(plain, "loss") == column(busy, "loss")


def test_evaluation_is_the_mean_over_all_held_out_rows_whatever_the_micro_batch(store, toy):
    base = ("data.held_out=0.2", "eval.every=5", "optimizer.lr=0", "model.dropout=0.5")
    losses = [
        record["eval/loss"]
        for size in (3, 12)
        for record in train(store, toy, *base, f"train.micro_batch={size}").metrics()
        if "eval/loss" in record
    ]
    assert len(losses) == 4 and losses[0] > 0
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-6)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_nonfinite_step_changes_nothing(store, toy, optimizer):
    settings = ("checkpoint.every=1", "checkpoint.keep=10", f"optimizer.type={optimizer}")
    run = train(store, toy, "objective.nonfinite_steps=[5]", *settings, stop_after=5)
    for part in ("weights", "ema", "optimizer"):
        torch.testing.assert_close(tensors(run, part, 5), tensors(run, part, 4), atol=0, rtol=0)
    assert column(resume(run), "skipped_steps") == [0] * 4 + [1] * 6
    assert [loss is None for loss in column(run, "loss")] == [step == 5 for step in range(1, 11)]


@pytest.mark.parametrize("log_every", [1, 100])
def test_nonfinite_steps_in_a_row_fail_the_run_and_keep_the_good_checkpoint(store, toy, log_every):
    settings = ("checkpoint.every=1", "checkpoint.keep=1", "train.max_nonfinite=3", f"log.every={log_every}")
    status = train(store, toy, "objective.nonfinite_steps=[4, 5, 6]", *settings, expect=Exit.FAILED).status()
    assert (status["state"], status["checkpoints"]) == ("failed", [2, 3])
    assert "not finite in 3 steps in a row" in status["message"]


def test_a_spike_in_an_early_micro_batch_skips_the_whole_step_and_is_logged_as_it_was(store, toy):
    settings = ("checkpoint.every=1", "checkpoint.keep=10", "train.spike_loss=20", "schedule.type=linear")
    run = train(store, toy, "objective.spike_steps=[5]", *settings)
    for part in ("weights", "ema", "optimizer"):
        torch.testing.assert_close(tensors(run, part, 5), tensors(run, part, 4), atol=0, rtol=0)
    assert column(run, "skipped_steps") == [0] * 4 + [1] * 6
    assert column(run, "loss")[4] > 1000 and column(run, "grad_norm")[5] < 10
    assert column(run, "lr") == column(train(store, toy, *settings), "lr")


def test_spikes_in_a_row_fail_the_run_also_across_a_resume(store, toy):
    settings = ("objective.spike_steps=[2, 4, 5, 6]", "train.spike_loss=20", "train.max_spikes=3")
    run = resume(train(store, toy, *settings, stop_after=5), expect=Exit.FAILED)
    assert "in 3 steps in a row, by step 6" in run.status()["message"]
    assert resume(run, "train.max_spikes=4").status()["step"] == 10


def test_an_ema_with_an_interval_decays_for_every_step_in_it(store, toy):
    run = train(store, toy, "ema.every=3", "ema.warmup=false", "checkpoint.every=1", "checkpoint.keep=10")
    before, live = tensors(run, "ema", 3), tensors(run, "weights", 6)
    torch.testing.assert_close(tensors(run, "ema", 5), before, atol=0, rtol=0)
    expected = {key: 0.9**3 * values + (1 - 0.9**3) * live[key] for key, values in before.items()}
    torch.testing.assert_close(tensors(run, "ema", 6), expected)


def test_fp16_overflow_lowers_the_scale_and_is_a_fault_only_at_scale_1():
    loss_scaler = LossScaler(
        PrecisionPolicy("fp16", False, torch.device("cpu")), Train(global_batch=1, micro_batch=1, max_nonfinite=2)
    )
    fine, overflow = torch.ones(1), torch.ones(1) / 0
    for _ in range(16):
        assert loss_scaler.update(fine, overflow) == 1 and loss_scaler.check_health(0)
    assert loss_scaler.scale == 1
    assert loss_scaler.update(fine, overflow) == 1 and not loss_scaler.check_health(0)
    for _ in range(2000):
        assert loss_scaler.update(fine, fine) == 0
    assert loss_scaler.scale == 2 and loss_scaler.check_health(0)


def test_fp16_follows_fp32(store, toy):
    half, full = (train(store, toy, f"precision.compute={c}", "optimizer.lr=0") for c in ("fp16", "fp32"))
    pairs = [(a, b) for a, b in zip(column(half, "grad_norm"), column(full, "grad_norm"), strict=True) if a]
    assert len(pairs) >= 7 and all(a == pytest.approx(b, rel=0.01) and a != b for a, b in pairs)


def test_checkpoints_follow_steps_or_minutes_and_one_is_written_at_the_end(store, toy):
    assert train(store, toy, "checkpoint.keep=2").status()["checkpoints"] == [8, 10]
    timed = train(store, toy, "checkpoint.every=1000", "checkpoint.every_minutes=1e-9")
    assert timed.status()["checkpoints"] == [8, 9, 10]


def test_learning_rates_scale_with_the_batch_and_weight_decay_follows_its_cosine(store, toy):
    group = 'optimizer.groups.head={match=["head.*"], lr=%s, weight_decay=0}'
    decay = ("optimizer.weight_decay=0.5", "optimizer.final_weight_decay=0", "checkpoint.every=1", "checkpoint.keep=10")
    scaled = train(store, toy, *decay, group % 0.25, "optimizer.lr=0.125", "optimizer.lr_batch=48")
    plain = train(store, toy, *decay, group % 0.0625, "optimizer.lr=0.03125")
    assert results(scaled) == results(plain)
    assert column(plain, "weight_decay") == pytest.approx([(1 + math.cos(math.pi * n / 9)) / 4 for n in range(10)])
    # With such a large eps, only weight decay moves the weights.
    still = train(store, toy, *decay, group % 0.1, "optimizer.eps=1e12", "optimizer.lr=0.1")
    torch.testing.assert_close(*(tensors(still, step=step)["model/head.weight"] for step in (1, 10)))
    first, last = (tensors(still, step=step)["model/body.0.weight"] for step in (1, 10))
    torch.testing.assert_close(last, first * math.prod(1 - 0.1 * d for d in column(still, "weight_decay")[1:]))


@pytest.mark.parametrize("end", ["lowest", "highest"])
def test_the_best_checkpoint_is_saved_and_kept_also_across_stops(store, toy, tmp_path, end):
    settings = ("data.held_out=0.3", "eval.every=1", "checkpoint.keep=1", "checkpoint.best=error", "optimizer.lr=0.5")
    run = train(store, toy, *settings, f"checkpoint.best_is={end}", "eval.weights=live", stop_after=3)
    losses = column(resume(resume(run, stop_after=8)), "eval/loss")
    best = 1 + losses.index({"lowest": min, "highest": max}[end](losses))
    assert (
        best < 10 and run.status()["checkpoints"] == [best, 10] and f"best         {best}" in cli("status", run.id).out
    )
    assert f"of step {best}," in cli("export", run.id, "--best", "--out", tmp_path / "best.safetensors").out


def test_an_unknown_best_metric_is_refused_before_the_first_step(store, toy):
    run = train(store, toy, "data.held_out=0.3", "eval.every=5", "checkpoint.best=eror", expect=Exit.BAD_INPUT)
    assert 'Did you mean "error"' in log_of(run) and not run.metrics()


def test_epochs_decide_the_steps(store, toy):
    status = train(store, toy, "unset=train.steps", "train.epochs=2").status()
    assert status["step"] == status["steps"] == math.ceil(2 * 41 / 12)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ('{a={match=["haed.*"]}}', 'Did you mean "head.*"'),
        ('{a={match=["head.*"]}, b={match=["*.bias"]}}', "both a and b"),
    ],
)
def test_a_group_must_match_and_must_not_overlap(store, toy, groups, message):
    assert message in log_of(train(store, toy, f"optimizer.groups={groups}", expect=Exit.BAD_INPUT))


def test_draws_depend_on_the_position_not_on_the_micro_batch():
    whole, half = Draws(1, MicroBatch(5, 9, 0, range(4))), Draws(1, MicroBatch(5, 9, 1, range(2, 4)))
    assert torch.equal(whole.uniform("a")[2:], half.uniform("a"))
    assert torch.equal(whole.normal("a", [(3,)] * 4)[3], half.normal("a", [(5,), (3,)])[1])
    others = (Draws(2, MicroBatch(5, 9, 0, range(4))), Draws(1, MicroBatch(6, 9, 0, range(4))))
    values = torch.cat([whole.uniform("a"), whole.uniform("b"), *(other.uniform("a") for other in others)])
    assert len(values.unique()) == 16
    assert whole.joint_uniform("a") != half.joint_uniform("a")
