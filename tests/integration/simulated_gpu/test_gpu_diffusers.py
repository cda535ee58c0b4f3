"""Every diffusers family on the simulated GPU, from encoding to sampling, against the CPU."""

import json

import pytest
from diffusers_runs import CASES, small_references, write_case
from helpers import column, log_of, replays_exactly, train
from rotation import commit_number, marked, rotate
from simulated import simulated_workers

from runner.runs.store import Store

IN_CI = rotate(list(CASES), 3, commit_number())


@pytest.mark.parametrize("name", marked(CASES, IN_CI, pytest.mark.simulated_gpu))
def test_a_family_gives_the_cpus_losses_in_bf16_resumes_and_samples(tmp_path, name):
    manifest, settings = write_case(name, tmp_path)
    settings += [
        "lora.rank=2",
        "train.steps=3",
        "train.activation_checkpointing=true",
        "data.held_out=0.25",
        "eval.every=3",
    ]
    # FLUX rounds its timestep to the compute dtype, which a random network is sensitive to.
    settings += ["precision.compute=bf16"] if name.startswith("flux") else []
    with small_references():
        on_cpu = train(Store(tmp_path / "cpu"), manifest, *settings, "unset=sample")
    with simulated_workers() as observed:
        run = train(Store(tmp_path / "gpu"), manifest, *settings, "precision.frozen=bf16", around=small_references)
        replays_exactly(run, 2, around=small_references)
    assert "device simulated h100" in log_of(run) and "compute bf16" in log_of(run)
    assert column(run, "loss") == pytest.approx(column(on_cpu, "loss"), rel=0.03)
    assert run.metrics()[-1]["eval/loss"] == pytest.approx(on_cpu.metrics()[-1]["eval/loss"], rel=0.03)
    assert json.loads((run.samples / "step-00000003/index.json").read())
    assert observed.steps and "_safe_softmax" not in observed.operators
    # Given a padding mask, diffusers' Qwen-Image copies one integer to the device.
    waits = [line.partition(":")[0].rpartition("/")[2] for line in observed.waits.elements()]
    assert waits == (["transformer_qwenimage.py"] * observed.steps if name == "qwen_image" else [])
