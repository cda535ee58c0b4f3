"""Prodigy and Muon in real runs, against their libraries in a plain loop."""

import math

import pytest
import torch
from helpers import check_error, column, results, resume, rows_read, tensors, train
from prodigyopt import Prodigy
from simulated import simulated_workers

from runner.checkpoint.init_weights import of_network
from runner.errors import Exit, UserError
from runner.manifest.resolve import resolve
from runner.models.random_init import build_network
from runner.train.memory.estimate import Estimator

# Each step leaves one expert without gradients. The second expert has no state yet at step 2, and step 5 is skipped.
RUN = ("model.type=experts", "model.blocks=1", "objective.type=experts", "objective.turns=[0, 0, 0, 1, 1]")
RUN += ("objective.nonfinite_steps=[5]", "train.micro_batch=12", "schedule.type=cosine", "schedule.warmup_steps=2")
RUN += ("optimizer.clip_norm=0.5", "optimizer.weight_decay=0.1")
PRODIGY = ("optimizer.type=prodigy", "optimizer.lr=1.0", "optimizer.d0=1e-3", "optimizer.use_bias_correction=true")
PRODIGY += ("optimizer.slice_p=2", 'optimizer.groups.own={match=["*.up.*"], weight_decay=0}')
MUON = ("optimizer.type=muon", "optimizer.momentum=0.8", 'optimizer.adamw=["*.0.0.down.weight"]')
MUON += ('optimizer.groups.own={match=["*.up.*"], lr=0.05, weight_decay=0}',)
OPTIMIZERS = {"prodigy": PRODIGY, "muon": MUON}


def plain_loop(network, optimizers, rows):
    """Train as `RUN` says, and yield before each update."""
    peaks = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    # The run reads the rows of the skipped step once more, to list them in its log.
    rows = rows[:60] + rows[-60:]
    for step in range(10):
        for group, lr in peaks:
            group["lr"] = lr * (step / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 8)) / 2)
        x = torch.tensor([[row / 10 - 2] for row in rows[12 * step : 12 * step + 12]])
        network.zero_grad()
        ((network(x, int(step % 5 > 2)) - x.sin()).square().sum() * (1 / 12)).backward()
        # Clip with the loop's rounding, so that the optimizers get the same gradients bit for bit.
        gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
        norm = torch.stack([gradient.norm() for gradient in gradients]).square().sum().sqrt()
        torch._foreach_div_(gradients, ((norm + 1e-6) / 0.5).clamp(min=1))
        yield
        for optimizer in optimizers if step != 4 else ():
            optimizer.step()


def split(parameters, **own):
    groups = [{"params": [], "weight_decay": 0.1}, {"params": [], "weight_decay": 0, **own}]
    for name, parameter in parameters.items():
        groups[".up." in name]["params"].append(parameter)
    return groups


def test_prodigy_equals_its_library_and_logs_the_learning_rate_that_it_uses(store, toy):
    with rows_read() as rows:
        run = train(store, toy, *RUN, *PRODIGY)
    network = build_network(resolve(toy, RUN).manifest, "model")
    plain = Prodigy(split(dict(network.named_parameters())), d0=1e-3, use_bias_correction=True, slice_p=2)
    group = plain.param_groups[0]
    rates = [group["d"] * group["lr"] for _ in plain_loop(network, [plain], rows)]
    assert group["d"] > 1.5e-3
    assert column(run, "lr") == column(run, "lr/own") == pytest.approx(rates, rel=1e-12)
    torch.testing.assert_close(of_network("model", tensors(run)), network.state_dict(), atol=0, rtol=0)


def test_muon_equals_its_library_with_adamw_for_all_but_the_hidden_matrices(store, toy):
    with rows_read() as rows:
        run = train(store, toy, *RUN, *MUON)
    network = build_network(resolve(toy, RUN).manifest, "model")
    rest = dict(network.named_parameters())
    names = [f"experts.{n}.0.{layer}.weight" for n in (0, 1) for layer in ("mix", "up")] + ["experts.1.0.down.weight"]
    kernels = {name: rest.pop(name) for name in names}
    matrices = {name: kernel.detach().flatten(1) for name, kernel in kernels.items()}
    muon = torch.optim.Muon(split(matrices, lr=0.05), lr=0.01, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    for _ in plain_loop(network, [muon, torch.optim.AdamW(split(rest, lr=0.05), lr=0.01, fused=True)], rows):
        for name, kernel in kernels.items():
            matrices[name].grad = None if kernel.grad is None else kernel.grad.flatten(1)
    assert [key for key in sorted(tensors(run, "optimizer")) if "momentum" in key] == sorted(
        f"model/{name}/momentum_buffer" for name in names
    )
    torch.testing.assert_close(of_network("model", tensors(run)), network.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_lora_with_convolutions_resumes_exactly_and_its_state_is_estimated(store, toy, name):
    settings = (*RUN, *OPTIMIZERS[name], "lora.rank=2", "lora.convolutions=true", "model.width=32")
    settings += ('optimizer.adamw=["*.down.*"]',) * (name == "muon")
    whole, run = train(store, toy, *settings), train(store, toy, *settings, stop_after=2)
    resume(resume(run, stop_after=7))
    assert results(run) == results(whole) and any(weight.ndim == 4 for weight in tensors(run).values())
    stored = sum(value.nbytes for value in tensors(run, "optimizer").values() if value.ndim)
    estimate = Estimator().estimate(resolve(toy, settings).manifest).parts["optimizer"]
    # Prodigy keeps no copy of a B that starts at zero.
    assert stored <= estimate < (1.1 if name == "prodigy" else 1.01) * stored


def test_prodigy_freezes_a_group_whose_learning_rate_is_zero(store, toy):
    run = train(store, toy, *RUN, *PRODIGY, 'optimizer.groups.held={match=["head.*"], lr=0}', "train.steps=4")
    before = build_network(resolve(toy, RUN).manifest, "model").state_dict()
    unchanged = {name for name, value in of_network("model", tensors(run)).items() if value.equal(before[name])}
    assert unchanged == {"head.weight", "head.bias"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["optimizer.type=prodigy"], "found 0.01, but Prodigy multiplies it"),
        ([*PRODIGY, "optimizer.groups.own.lr=0.5"], "one learning rate for all groups"),
        ([*PRODIGY, "optimizer.lr_batch=4"], "estimates by itself"),
        ([*PRODIGY, "optimizer.betas=[0, 0.9]"], "above 0"),
        ([*PRODIGY, "parallel.type=fsdp"], "prodigy estimates one step size from all of them"),
        ([*MUON, "parallel.type=deepspeed", "parallel.zero_stage=1"], "muon orthogonalizes whole matrices"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_the_reason(toy, settings, message):
    assert message in check_error(toy, *settings)


def test_muon_needs_a_matrix_and_its_patterns_must_match_and_cannot_change_on_resume(store, toy):
    for patterns, message in (('["*"]', "no trained parameter is left"), ('["tail.*"]', "matches no trained")):
        run = train(store, toy, *RUN, *MUON, f"optimizer.adamw={patterns}", expect=Exit.BAD_INPUT)
        assert message in run.status()["message"]
    with pytest.raises(UserError, match="cannot change on resume"):
        resume(train(store, toy, *RUN, *MUON, stop_after=1), "optimizer.adamw=[]", allow_change=True)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [pytest.param(name, 1, marks=pytest.mark.simulated_gpu) for name in OPTIMIZERS]
    + [pytest.param(name, 2, marks=pytest.mark.exhaustive) for name in OPTIMIZERS],
)
def test_a_gpu_gives_the_cpus_losses_and_resumes_exactly(store, toy, name, ranks):
    settings = (*RUN, *OPTIMIZERS[name], "train.steps=4", "precision.compute=fp32", "train.micro_batch=6")
    on_cpu = train(store, toy, *settings)
    settings += (f"parallel.processes_per_node={ranks}",)
    with simulated_workers() as observed:
        whole, run = train(store, toy, *settings), resume(train(store, toy, *settings, stop_after=3))
    assert results(run) == results(whole) and column(run, "loss") == pytest.approx(column(on_cpu, "loss"), rel=1e-3)
    ours = {place.partition(":")[0]: count for place, count in observed.waits.items() if place.startswith("runner/")}
    assert ours == {"runner/train/step_status.py": observed.steps}
