"""The strategies and the number formats on simulated GPUs, against one process on the CPU."""

import pytest
import torch
from helpers import SHORT, STAGE1, STAGE2, column, few_clips, log_of, replays_exactly, tensors, train
from simulated import simulated_workers

from runner.parallel.fsdp import HAS_DTYPE_OVERRIDES
from runner.runs.store import Store

pytestmark = pytest.mark.simulated_gpu

TWO = "parallel.processes_per_node=2"
LAYOUTS = {
    "ddp": ["type=ddp"],
    "fsdp": ["type=fsdp"],
    "zero2": ["type=deepspeed"],
    "zero3": ["type=deepspeed", "zero_stage=3"],
    "sequence": ["sequence=2"],
    "fsdp-offload": ["type=fsdp", "offload=true"],
    "zero2-offload": ["type=deepspeed", "offload=true"],
    "zero3-offload": ["type=deepspeed", "zero_stage=3", "offload=true"],
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A store, and the settings of a run that accumulates on two ranks."""
    folder = tmp_path_factory.mktemp("strategies")
    settings = (*SHORT, "checkpoint.every=2", "model.blocks=1", "train.micro_batch=1", "sample.steps=1")
    settings += ("precision.compute=fp32", f"data.uri={few_clips(folder / 'data', 6)}", "data.held_out=0.2")
    return Store(folder / "runs"), (*settings, "model.codec.griffin_lim_rounds=1")


@pytest.fixture(scope="module")
def on_cpu(base):
    return train(base[0], STAGE1, *base[1])


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_strategy_gives_the_cpus_losses_and_our_code_causes_no_host_sync(base, on_cpu, name):
    with simulated_workers() as observed:
        run = train(base[0], STAGE1, *base[1], TWO, *(f"parallel.{setting}" for setting in LAYOUTS[name]))
        if "offload" not in name:
            replays_exactly(run, 2)
    assert column(run, "loss") == pytest.approx(column(on_cpu, "loss"), abs=1e-4)
    assert column(run, "grad_norm") == pytest.approx(column(on_cpu, "grad_norm"), rel=1e-3)
    torch.testing.assert_close(tensors(run, "ema"), tensors(on_cpu, "ema"), atol=1e-3, rtol=0)
    ours = {place.partition(":")[0]: count for place, count in observed.waits.items() if place.startswith("runner/")}
    if "offload" in name:
        # The CPU updates the weights, so it must wait for the gradients and for the skip decision.
        assert ours.pop("runner/train/step_status.py") == observed.steps
        assert ours == ({"runner/parallel/zero.py": observed.steps} if name == "zero3-offload" else {})
    else:
        assert observed.steps and not (ours if name == "zero3" else observed.waits)


def test_fsdp_gathers_in_bf16_and_reduces_once_with_ddps_results(base):
    """With the critic, and so with several calls of each network and phases that freeze them."""
    settings = (*base[1], TWO, "unset=init", "unset=sample", "precision.compute=bf16", "train.steps=2")
    settings += ("objective.adversarial.critic.layers=1", "model.max_frames=48", "model.text.max_tokens=16")
    with simulated_workers() as observed:
        ddp = train(base[0], STAGE2, *settings)
        fsdp = train(base[0], STAGE2, *settings, "parallel.type=fsdp", "parallel.sharding=gradients")
    dtype = "bf16" if HAS_DTYPE_OVERRIDES else "fp32"
    assert f"gather_dtype {dtype}, reduce_every step" in log_of(fsdp) and not observed.waits
    for key in ("loss", "loss/critic"):
        assert column(fsdp, key)[0] == pytest.approx(column(ddp, key)[0], abs=1e-5)
    for key in ("loss", "grad_norm", "grad_norm/critic"):
        assert column(fsdp, key) == pytest.approx(column(ddp, key), rel=0.01)


WIDE = ("model.width=256", "model.mlp_width=256", "train.global_batch=2", "train.micro_batch=2", "unset=sample")
EIGHT_BIT = ("optimizer.type=adamw8bit", "optimizer.betas=[0.9, 0.99]")
FORMATS = {
    "fp8": (("precision.compute=bf16", "precision.fp8=true"), "_scaled_mm"),
    "fp16": (("precision.compute=fp16",), "_scaled_dot_product_efficient_attention"),
    "adamw8bit": (EIGHT_BIT, "quantize_blockwise"),
    "adamw8bit-fsdp": ((*EIGHT_BIT, TWO, "parallel.type=fsdp"), "quantize_blockwise"),
    "adamw8bit-zero2": ((*EIGHT_BIT, TWO, "parallel.type=deepspeed"), "quantize_blockwise"),
    "nf4": (("lora.rank=4", "precision.frozen=nf4", "precision.compute=bf16"), "dequantize_4bit"),
    "nf4-fsdp": (
        ("lora.rank=4", "precision.frozen=nf4", "precision.compute=bf16", "parallel.type=fsdp"),
        "dequantize_4bit",
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_number_format_steps_and_resumes(base, name):
    (store, shared), (settings, operator) = base, FORMATS[name]
    plain = ("precision.compute=fp32", "precision.fp8=false", "parallel.type=ddp", "parallel.processes_per_node=1")
    reference = train(store, STAGE1, *shared, *WIDE, *settings, *plain)
    with simulated_workers() as observed:
        run = train(store, STAGE1, *shared, *WIDE, *settings)
        replays_exactly(run, 2)
    assert column(run, "loss") == pytest.approx(column(reference, "loss"), rel=0.05)
    assert column(run, "skipped_steps")[-1] == 0
    assert observed.operators[operator] and observed.steps and not observed.waits
