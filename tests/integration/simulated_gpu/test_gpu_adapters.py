"""DoRA, LoKr, adapters on convolutions and the helper adapter on simulated GPUs, against one process on the CPU."""

import pytest
from adapters import Layered, last_sample
from helpers import column
from simulated import simulated_workers

pytestmark = pytest.mark.simulated_gpu

FSDP = ("parallel.type=fsdp", "parallel.processes_per_node=2")


@pytest.mark.parametrize(
    ("method", "layout"),
    [("dora", FSDP), ("lokr", ()), ("dora", ("train.offload_blocks=1.0",))],
    ids=["dora-fsdp", "lokr", "dora-offloaded"],
)
def test_an_adapter_gives_the_cpus_losses_in_bf16_and_causes_no_host_sync(tmp_path, method, layout):
    layered = Layered(tmp_path)
    helper = layered.file("helper", layered.lora({"blocks.0.q": 2, "blocks.1.image": 3})[0])
    settings = ("lora.rank=2", "lora.convolutions=true", f"lora.method={method}", f"helper_adapter.from={helper}")
    settings += ("precision.frozen=int8", "train.activation_checkpointing=true", "optimizer.lr=1e-3")
    on_cpu = layered.train(*settings)
    with simulated_workers() as observed:
        run = layered.train(*settings, *layout, "precision.compute=bf16")
    assert column(run, "loss") == pytest.approx(column(on_cpu, "loss"), rel=0.02)
    assert last_sample(run) == pytest.approx(last_sample(on_cpu), abs=0.03)
    assert observed.steps and not [place for place in observed.waits if "toy.py" not in place]
