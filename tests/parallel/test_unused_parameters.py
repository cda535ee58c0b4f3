"""A parameter that has no gradient in a whole step, like an expert that is not called, is left alone in that step."""

import itertools

import pytest
import torch
from helpers import column, replays_exactly, tensors, train
from rotation import marked

RUN = ("model.type=experts", "model.blocks=2", "objective.type=experts", "objective.turns=[0, 1, 1, 0, 1]")
RUN += ("train.steps=5", "optimizer.weight_decay=0.5", "checkpoint.every=1", "checkpoint.keep=all")
LAYOUTS = {
    "ddp": ["type=ddp"],
    "fsdp": ["type=fsdp", "reduce_every=step"],
    "fsdp-micro-batch": ["type=fsdp", "reduce_every=micro_batch"],
    "fsdp-gradients": ["type=fsdp", "sharding=gradients"],
    "fsdp-offload": ["type=fsdp", "offload=true"],
    **{f"zero{stage}": ["type=deepspeed", f"zero_stage={stage}"] for stage in (1, 2, 3)},
    **{f"zero{stage}-offload": ["type=deepspeed", f"zero_stage={stage}", "offload=true"] for stage in (1, 2, 3)},
}
ADAPTERS = {"full": (), "lora": ("lora.rank=2", "train.activation_checkpointing=true")}
IN_CI = {("fsdp", "lora"), ("zero3", "full")}


@pytest.mark.parametrize(("layout", "adapter"), marked(itertools.product(LAYOUTS, ADAPTERS), IN_CI))
def test_an_unused_expert_gets_no_momentum_and_no_weight_decay(store, toy, layout, adapter):
    settings = (*RUN, *ADAPTERS[adapter])
    parallel = [f"parallel.{setting}" for setting in ("processes_per_node=2", *LAYOUTS[layout])]
    plain, run = train(store, toy, *settings), train(store, toy, *settings, *parallel)
    for part in ("weights", "optimizer"):
        before, after = tensors(run, part, 1), tensors(run, part, 3)
        idle = {name for name in before if "/experts.0." in name}
        assert idle and {name for name in before if before[name].equal(after[name])} == idle
        torch.testing.assert_close(tensors(run, part), tensors(plain, part))
    assert column(run, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=1e-4)
    if (layout, adapter) not in IN_CI:
        replays_exactly(run, 4)
