"""`train.offload_blocks` on the simulated GPU: the same bits as without it, in less memory."""

import os

import pytest
from helpers import files_in, log_of, results, resume, train
from rotation import marked
from simulated import on_gpu, simulated_workers

from runner.manifest.resolve import resolve

EXPERTS = ("model.type=experts", "objective.type=experts", "lora.rank=2", "train.global_batch=4", "train.micro_batch=2")
CHECKPOINTING = "train.activation_checkpointing=true"
VARIANTS = {
    "autocast": (),
    "checkpointing": (CHECKPOINTING,),
    "int8": ("precision.frozen=int8",),
    "nf4": ("precision.frozen=nf4", CHECKPOINTING),
    "fp32": ("precision.compute=fp32", "train.activation_checkpointing=0.5"),
    "dora": ("lora.method=dora", "lora.convolutions=true"),
}


def shrink_workspaces():
    """Those of cuBLAS would dwarf these networks."""
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":16:1", CUBLASLT_WORKSPACE_SIZE="16")


def two_steps(file, settings):
    """Train each expert for a step. Return the gradient norms, the memory, the estimate and the host syncs."""
    import torch

    from benchmarks.simulated_gpu import runtime
    from runner.diagnostics.synthetic import one_step, synthetic_loop
    from runner.distributed.world import World
    from runner.train.memory.estimate import Estimator

    shrink_workspaces()
    loop = synthetic_loop(resolve(file, settings).manifest, World(torch.device("cuda", 0)))
    steps = [one_step(loop)]
    with runtime.counting_waits() as waits:
        steps.append(one_step(loop))
    peak, idle = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    weights = torch.cat([shard.values.flatten() for shard in loop.networks.state()["weights"].values()]).tolist()
    values = [step.gradient_norms["model"].item() for step in steps], weights
    return values, peak, idle, Estimator().estimate(loop.loader.manifest), dict(waits)


@pytest.mark.parametrize("name", marked(VARIANTS, ("autocast", "nf4"), pytest.mark.simulated_gpu))
def test_offloading_gives_the_same_bits_in_the_estimated_memory_without_a_host_sync(toy, name):
    settings = (*EXPERTS, "model.width=256", "model.blocks=6", *VARIANTS[name])
    expected, whole_peak, whole_idle, _, _ = on_gpu(two_steps, toy, settings)
    values, peak, idle, estimate, waits = on_gpu(two_steps, toy, (*settings, "train.offload_blocks=1"))
    assert values == expected and all(values[0]) and not waits
    block = estimate.parts["prefetching"] / 2
    # Between steps no block is left on the device, and within one there are two of the twelve.
    assert whole_idle - idle == pytest.approx(12 * block, rel=0.05)
    assert whole_peak - peak > 9.5 * block
    assert estimate.peak == pytest.approx(peak, rel=0.1) and estimate.offloaded >= 12 * block


@pytest.mark.simulated_gpu
def test_offloaded_activations_give_the_same_bits_in_the_estimated_memory(toy):
    """With dropout, which the recomputation must repeat although the blocks get only keyword arguments."""
    settings = (*EXPERTS, "model.width=32", "model.blocks=8", "train.global_batch=512", "train.micro_batch=512")
    settings += ("lora.dropout=0.5", "precision.compute=fp32", "objective.turns=[0]", 'lora.targets=["experts.0.*.up"]')
    offloading = (*settings, CHECKPOINTING, "train.offload_blocks=1")
    expected, *_ = on_gpu(two_steps, toy, settings)
    values, peak, _, estimate, waits = on_gpu(two_steps, toy, (*offloading, "train.offload_activations=true"))
    assert values == expected and not waits and estimate.peak == pytest.approx(peak, rel=0.1)
    # Seven inputs need gradients. A block's backward pass brings two back, and holds a gradient for `context`.
    assert on_gpu(two_steps, toy, offloading)[1] - peak > 4 * 512 * 3 * 32 * 4


def sampled(run, out):
    import torch

    from runner.plugin import SamplerSpec
    from runner.train.offline_sampling import from_checkpoint

    shrink_workspaces()
    from_checkpoint(run, 4, SamplerSpec.of("experts", prompts=["0.5"]), str(out))
    return files_in(out)["0.txt"], torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("ranks", marked((1, 2), (2,), pytest.mark.simulated_gpu))
def test_a_run_with_ema_evaluation_and_samples_resumes_exactly_across_a_change(store, toy, tmp_path, ranks):
    settings = (*EXPERTS, "train.steps=4", "train.micro_batch=1", "model.width=64", "data.held_out=0.1", "eval.every=2")
    settings += ('sample.prompts=["0.5"]', "sample.every=2", f"parallel.processes_per_node={ranks}")
    with simulated_workers() as without:
        plain = train(store, toy, *settings)
    with simulated_workers() as observed:
        run = train(store, toy, *settings, "train.offload_blocks=0.5", stop_after=2)
        resume(run, "train.offload_blocks=1")
    assert "of 3 blocks in host memory" in log_of(run) and "of 6 blocks in host memory" in log_of(run)
    assert results(run) == results(plain) and files_in(run.samples) == files_in(plain.samples) != {}
    # DDP waits once in a step that leaves parameters unused, to learn whether another rank has used them.
    for found in (without, observed):
        assert found.steps and found.waits == ({"autograd": found.steps} if ranks > 1 else {})
    (expected, whole_peak), (sample, peak) = (on_gpu(sampled, r, tmp_path / r.id) for r in (plain, run))
    assert sample == expected and peak < 0.6 * whole_peak
