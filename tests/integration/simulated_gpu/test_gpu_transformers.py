"""The transformers recipe on the simulated GPU, against the CPU. CI runs one of the cases, rotating by commit."""

import pytest
from helpers import column, log_of, replays_exactly, train
from rotation import commit_number, marked, rotate
from simulated import simulated_workers
from transformers_runs import write_case

from runner.runs.store import Store

CASES = {
    "packed": ("llama", ("lora.rank=2", "precision.frozen=nf4", "train.activation_checkpointing=true")),
    "padded": ("gpt2", ("model.packing=false", "train.deterministic=true")),
    "window": ("mistral", ("parallel.type=fsdp", "parallel.processes_per_node=2")),
    "t5": ("t5", ()),
    "whisper": ("whisper", ("lora.rank=2",)),
}
IN_CI = rotate(list(CASES), 1, commit_number())


@pytest.mark.parametrize("name", marked(CASES, IN_CI, pytest.mark.simulated_gpu))
def test_it_gives_the_cpus_losses_in_bf16_without_host_syncs_and_resumes(tmp_path, name):
    model_type, settings = CASES[name]
    manifest = write_case(model_type, tmp_path)
    settings += ("objective.chunk_tokens=4", "optimizer.lr=1e-3", "sample.count=1", "sample.max_new_tokens=3")
    on_cpu = train(
        Store(tmp_path / "cpu"), manifest, *(s for s in settings if not s.startswith(("parallel", "train.d")))
    )
    with simulated_workers() as observed:
        run = train(Store(tmp_path / "gpu"), manifest, *settings)
        replays_exactly(run, 2)
    assert "device simulated h100" in log_of(run) and "compute bf16" in log_of(run)
    assert column(run, "loss") == pytest.approx(column(on_cpu, "loss"), rel=0.03)
    assert (run.samples / "step-00000004/0.txt").exists()
    assert observed.steps and not observed.waits and "_safe_softmax" not in observed.operators
