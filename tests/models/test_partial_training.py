"""LoRA, train.only, frozen networks, and the quantization of frozen weights and of the optimizer's state."""

import math
from pathlib import Path

import pytest
import torch
from helpers import SHORT, STAGE1, check_error, column, few_clips, log_of, results, resume, tensors, train
from safetensors.torch import load_file
from torch import nn

from runner.checkpoint.init_weights import of_network
from runner.errors import Exit
from runner.manifest.resolve import resolve
from runner.models.meta_device import build_from_recipe, swap_data
from runner.models.quantization import QuantizedLinear
from runner.models.random_init import build_network
from runner.runs.store import Store
from runner.train import tasks
from runner.train.adamw8bit import AdamW8bit

LORA = ("lora.rank=2", "lora.alpha=6", "optimizer.lr=0.02")


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """A base run, and a function that fine-tunes it."""
    folder = tmp_path_factory.mktemp("partial")
    store, small = Store(folder / "runs"), (*SHORT, "model.blocks=2", f"data.uri={few_clips(folder / 'data')}")
    base = train(store, STAGE1, *small, run_id="base")
    return base, lambda *sets, **keywords: train(store, STAGE1, *small, "init.from=base", *sets, **keywords)


def exported(run, file, which="live"):
    tasks.export(run.folder.uri, None, "safetensors", which, str(file))
    return load_file(file)


def test_lora_starts_as_its_base_stores_only_adapters_and_exports_merged(speech, tmp_path):
    base, fine_tune = speech
    run = fine_tune(*LORA, 'lora.targets=["blocks.*.mlp.w?"]')
    # Also frozen, because torch 2.11 rounds a matmul differently for a frozen weight than for a trained one.
    idle = fine_tune("optimizer.lr=0", 'train.only=["output_norm.*"]')
    assert column(run, "loss")[0] == column(idle, "loss")[0] and column(run, "loss")[1] != column(idle, "loss")[1]
    layers = [f"blocks.{block}.mlp.w{number}" for block in (0, 1) for number in (1, 2, 3)]
    for which, part in (("live", "weights"), ("ema", "ema")):
        adapters, expected = of_network("model", tensors(run, part)), of_network("model", tensors(base))
        assert set(adapters) == {f"{layer}.lora_{factor}.weight" for layer in layers for factor in "AB"}
        for layer in layers:
            expected[f"{layer}.weight"] += 3 * adapters[f"{layer}.lora_B.weight"] @ adapters[f"{layer}.lora_A.weight"]
        torch.testing.assert_close(exported(run, tmp_path / which, which), expected)


def test_the_next_run_merges_adapters_or_continues_them_and_computes_the_same(speech, tmp_path):
    fine_tune = speech[1]
    first = fine_tune(*LORA)
    still = (f"init.from={first.id}", "optimizer.lr=0")
    merged, same, other = fine_tune(*still), fine_tune(*LORA, *still), fine_tune("lora.rank=3", *still)
    torch.testing.assert_close(tensors(same), tensors(first), atol=0, rtol=0)
    assert "the adapters" in log_of(other) and not any("lora" in name for name in tensors(merged))
    for run in (same, other):
        assert column(run, "loss") == pytest.approx(column(merged, "loss"), rel=1e-5)

    sampler = first.latest().spec.manifest.sample.dump() | {"prompts": ["zero"]}
    tasks.sample(first.folder.uri, None, sampler, str(tmp_path))
    during = fine_tune(*LORA, 'sample.prompts=["zero"]').samples / "step-00000003/0.wav"
    assert (tmp_path / "0.wav").read_bytes() == during.read()


@pytest.mark.parametrize(("form", "error"), [("bf16", 0.003), ("int8", 0.01), ("fp8", 0.04), ("nf4", 0.12)])
def test_a_quantized_layer_is_small_and_accurate_and_saves_no_dequantized_weight(form, error):
    torch.manual_seed(0)
    linear = nn.Linear(131, 67)
    linear.weight.data[0] = 0
    layer = QuantizedLinear(linear, form)
    swap_data(layer.packed, torch.zeros(layer.packed.shape))
    layer.quantize(linear.weight.detach())
    assert layer.packed.nbytes / linear.weight.numel() == pytest.approx({"bf16": 2, "nf4": 0.56}.get(form, 1), rel=0.04)

    x, saved = torch.randn(2, 3, 131, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        y = layer(x)
    assert [tensor.data_ptr() for tensor in saved] == [layer.packed.data_ptr()]
    for own, exact in (
        (y, linear(x)),
        (torch.autograd.grad(out.square().sum(), x)[0] for out in (layer(x), linear(x))),
    ):
        assert 0 < (own - exact).norm() / exact.norm() < error


def test_frozen_weights_are_stored_once_outlive_the_parent_and_may_change_their_format(store, toy):
    parent = train(store, toy, run_id="parent")
    before, settings = tensors(parent), ("init.from=parent", 'train.only=["head.*"]', "checkpoint.keep=9")
    uninterrupted, run = train(store, toy, *settings), train(store, toy, *settings, stop_after=2)
    parent.remove()
    assert results(resume(run)) == results(uninterrupted) and set(tensors(run)) == {
        "model/head.weight",
        "model/head.bias",
    }
    assert all(name.startswith("attempt1-") for name in run.checkpoints.frozen.files)
    after = exported(run, toy.with_name("out"))
    assert {name for name in after if not torch.equal(after[name], before[f"model/{name}"])} == {
        "head.weight",
        "head.bias",
    }
    assert "1 frozen layers" in log_of(resume(run, "train.steps=12", "precision.frozen=int8", allow_change=True))

    (file,) = Path(run.checkpoints.frozen.folder.uri).glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert file.name in resume(run, "train.steps=14", expect=Exit.BAD_INPUT).status()["message"]


@pytest.mark.parametrize("kind", ["fsdp", pytest.param("deepspeed", marks=pytest.mark.full)])
def test_a_frozen_teacher_tied_weights_and_unused_ones_shard_too(store, toy, kind):
    settings = (
        "objective.teacher=true",
        "model.tied=true",
        "optimizer.weight_decay=0.1",
        "objective.nonfinite_steps=[2]",
    )
    sharded = [
        f"parallel.type={kind}",
        "parallel.processes_per_node=3",
        *(["parallel.zero_stage=3"] * (kind != "fsdp")),
    ]
    plain, run = train(store, toy, *settings), train(store, toy, *settings, *sharded, stop_after=5)
    resume(run, "parallel.processes_per_node=2")
    for part in ("weights", "ema", "optimizer"):
        torch.testing.assert_close(tensors(run, part), tensors(plain, part))
    assert tensors(run)["model/never_used"] == 1 and not any(name.startswith("teacher") for name in tensors(run))
    assert "teacher/head.bias" in run.checkpoints.frozen.index["weights"]


def test_8_bit_adamw_is_that_of_bitsandbytes():
    import bitsandbytes

    torch.manual_seed(0)
    ours = [torch.randn(70, 99), torch.randn(9)]
    theirs, settings = [nn.Parameter(tensor.clone()) for tensor in ours], {"lr": 0.01, "weight_decay": 0.1}
    own = AdamW8bit(ours, settings | {"betas": [0.8, 0.9], "eps": 1e-6})
    library = bitsandbytes.optim.AdamW8bit(theirs, betas=(0.8, 0.9), eps=1e-6, **settings)
    for _ in range(5):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = second.grad = torch.randn_like(first)
        own.step()
        library.step()
    torch.testing.assert_close(ours, [tensor.detach() for tensor in theirs], atol=0, rtol=0)
    assert [own.state[tensor]["exp_avg_sq"].dtype for tensor in ours] == [torch.uint8, torch.float32]


def test_8_bit_state_moves_to_another_layout(store, toy):
    settings = ("optimizer.type=adamw8bit", "model.width=13001", "optimizer.lr=1e-5", "checkpoint.keep=9")
    plain, run = train(store, toy, *settings), train(store, toy, *settings, stop_after=3)
    resume(run, "parallel.type=fsdp", "parallel.processes_per_node=3", stop_after=6)
    resume(run, "parallel.type=ddp", "parallel.processes_per_node=1")
    assert column(run, "loss") == pytest.approx(column(plain, "loss"), rel=0.01)
    for step in (4, 8):
        own, expected = (tensors(each, "optimizer", step)["model/body.0.weight/exp_avg_sq"] for each in (run, plain))
        assert 0 < (own - expected).norm() / expected.norm() < 0.05


def test_weights_initialized_block_by_block_have_the_recipes_distribution():
    manifest = resolve(STAGE1, ["model.text.type=modernbert", "model.text.layers=2"]).manifest
    made, built = build_network(manifest, "model").state_dict(), build_from_recipe(manifest, "model").state_dict()
    for name, tensor in built.items():
        if not name.startswith(("span_proj", "valid_proj")):
            assert float(made[name].norm()) == pytest.approx(float(tensor.norm()), rel=4 / math.sqrt(tensor.numel())), (
                name
            )
    assert not torch.equal(made["blocks.0.mlp.w1.weight"], made["blocks.1.mlp.w1.weight"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (['lora.targets=["haed"]'], 'Did you mean "head"'),
        (['train.only=["bdy.*"]'], 'Did you mean "body.*"'),
        (['train.only=["*"]', "precision.frozen=nf4"], "no linear layer in a block is frozen"),
        (["lora.rank=1", 'optimizer.groups.a.match=["late"]'], "matches no trained parameter"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(store, toy, settings, message):
    assert message in log_of(train(store, toy, *settings, expect=Exit.BAD_INPUT))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["precision.frozen=nf4"], "all weights train"),
        (["precision.frozen=nf4", "precision.fp8=true", "lora.rank=2"], "would replace the layers"),
        (["parallel.sequence=3", "parallel.processes_per_node=3"], "does not divide model.heads = 4"),
        (["parallel.sequence=2"], "does not divide the 1 processes"),
        (["parallel.type=fsdp", "parallel.shard_size=2"], 'without sharding = "hybrid"'),
        (["parallel.type=fsdp", 'parallel.replicate=["model"]'], 'use type = "ddp"'),
        (["parallel.type=fsdp", "optimizer.type=adafactor"], "needs them whole"),
    ],
)
def test_check_refuses_with_the_reason(settings, message):
    assert message in check_error(STAGE1, *settings)
