"""LoRA on convolutions, DoRA and LoKr."""

import json

import pytest
import torch
from adapters import PROMPT, Layered, last_sample, outputs
from helpers import check_error, cli, cli_with_workers, column, log_of, replays_exactly, resume, tensors

from runner.errors import Exit
from runner.hub.lora import adapters_by_layer

METHODS = ("lora", "dora", "lokr")
ADAPTED = ("lora.rank=2", "lora.alpha=6", "lora.convolutions=true")
TWO = "parallel.processes_per_node=2"
STRATEGIES = {
    "ddp": (TWO,),
    "fsdp": (TWO, "parallel.type=fsdp"),
    "zero2": (TWO, "parallel.type=deepspeed"),
    "zero3": (TWO, "parallel.type=deepspeed", "parallel.zero_stage=3"),
}


@pytest.fixture(scope="module")
def layered(tmp_path_factory):
    return Layered(tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def base_loss(layered):
    return column(layered.train("optimizer.lr=0", "train.steps=1"), "loss")[0]


def layers_of(run):
    return {layer.rpartition(".")[2] for layer in adapters_by_layer(tensors(run))}


@pytest.mark.parametrize("method", [pytest.param("lora", marks=pytest.mark.full), "dora", "lokr"])
def test_an_adapter_starts_as_its_base_merges_to_pefts_forward_and_resumes_exactly(
    layered, base_loss, method, tmp_path
):
    run = layered.train(*ADAPTED, f"lora.method={method}", "train.activation_checkpointing=true")
    assert column(run, "loss")[0] == pytest.approx(base_loss, rel=1e-5)
    assert layers_of(run) == {"q", "k", "out", "image", *(() if method == "lokr" else ("line", "video"))}
    assert all(not torch.equal(tensor, tensors(run, step=2)[name]) for name, tensor in tensors(run).items())
    assert last_sample(run) == pytest.approx(outputs(layered.exported(run)), abs=1e-5)
    assert last_sample(run) != pytest.approx(outputs(layered.base), abs=0.01)

    def sample(*arguments):
        assert cli_with_workers("sample", run.folder, "--prompt", PROMPT, "--out", tmp_path, *arguments).code == 0
        return json.loads((tmp_path / "0.json").read_text())

    assert sample("--weights", "ema") == pytest.approx(outputs(layered.exported(run, "ema")), abs=1e-5)
    assert sample("--input", "scale=0.0") == pytest.approx(outputs(layered.base), abs=1e-5)
    merged = layered.exported(run)
    halfway = {key: (merged[key] + weight) / 2 for key, weight in layered.base.items()}
    assert sample("--weights", "live", "--input", "scale=0.5") == pytest.approx(outputs(halfway), abs=1e-5)
    replays_exactly(run, 2)


@pytest.mark.exhaustive
def test_another_method_starts_from_the_merged_weights_and_the_same_one_continues(layered):
    first = layered.train(*ADAPTED, "lora.method=lokr", "lora.factor=2")
    assert tensors(first)["model/blocks.0.q.lokr_w1"].shape == (2, 2)
    still = (*ADAPTED, f"init.from={first.id}", "optimizer.lr=0", "train.steps=1")
    assert last_sample(layered.train(*still, "lora.method=dora")) == pytest.approx(last_sample(first), abs=1e-5)
    same = layered.train(*still, "lora.method=lokr", "lora.factor=2")
    torch.testing.assert_close(tensors(same), tensors(first), atol=0, rtol=0)


def test_patterns_match_convolutions_only_on_request(layered):
    settings = ('lora.targets=["blocks.0.*"]', "train.steps=1")
    assert layers_of(run := layered.train(*settings)) == {"q", "k", "out"}
    assert run.latest().record["spec"]["manifest"]["lora"].keys() == {"rank", "alpha", "dropout", "targets"}
    assert layers_of(layered.train(*settings, "lora.convolutions=true")) == {"q", "k", "out", "line", "image", "video"}


@pytest.mark.parametrize("method", ["dora", "lokr"])
@pytest.mark.exhaustive
def test_a_quantized_base_trains_like_the_exact_one(layered, method):
    settings = (*ADAPTED, f"lora.method={method}", "optimizer.lr=1e-3")
    exact, quantized = (column(layered.train(*settings, f"precision.frozen={to}"), "loss") for to in ("fp32", "int8"))
    assert quantized == pytest.approx(exact, rel=0.01) and quantized != exact


@pytest.mark.parametrize("frozen", ["fp32", "int8"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.exhaustive
def test_every_strategy_gives_one_processs_results(layered, method, strategy, frozen):
    assert_like_one_process(layered, method, strategy, frozen)


@pytest.mark.parametrize(("method", "strategy"), [("dora", "zero3"), ("lokr", "fsdp")])
@pytest.mark.full
def test_sharded_weights_give_one_processs_results(layered, method, strategy):
    assert_like_one_process(layered, method, strategy, "int8")


def assert_like_one_process(layered, method, strategy, frozen):
    helper = layered.file("helper", layered.lora({"blocks.0.q": 2, "blocks.1.image": 3, "head": 1})[0])
    settings = (*ADAPTED, f"lora.method={method}", f"precision.frozen={frozen}", f"helper_adapter.from={helper}")
    settings += ("train.activation_checkpointing=true", "optimizer.eps=1e-4")
    plain, run = layered.train(*settings), layered.train(*settings, *STRATEGIES[strategy])
    assert column(run, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)
    assert last_sample(run) == pytest.approx(last_sample(plain), abs=1e-4)
    for part in ("weights", "ema"):
        torch.testing.assert_close(tensors(run, part), tensors(plain, part), atol=1e-4, rtol=0)
    replays_exactly(run, 2)


@pytest.mark.parametrize("method", ["dora", "lokr"])
@pytest.mark.exhaustive
def test_compiled_blocks_give_the_same_results(layered, method):
    helper = layered.file("helper", layered.lora({"blocks.0.q": 2})[0])
    settings = ("lora.rank=2", f"lora.method={method}", f"helper_adapter.from={helper}", "optimizer.eps=1e-4")
    plain, run = layered.train(*settings), layered.train(*settings, "train.compile=true")
    assert column(run, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)
    assert last_sample(run) == pytest.approx(last_sample(plain), abs=1e-4)


@pytest.mark.exhaustive
def test_the_method_cannot_change_on_resume(layered):
    run = layered.train("lora.rank=2", stop_after=1)
    result = cli("resume", run.folder, "--set", "lora.method=dora", "--allow-change")
    assert result.code == 2 and 'lora.method: "lora" -> "dora"' in result.err
    resume(run)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (['lora.targets=["*.image"]'], "Set lora.convolutions = true."),
        (['lora.targets=["*.grouped"]', "lora.convolutions=true"], "without groups can"),
        (['lora.targets=["*.video"]', "lora.convolutions=true", "lora.method=lokr"], "Only plain Conv2d layers"),
        (['lora.targets=["head"]', "lora.convolutions=true"], "lora.convolutions would do nothing"),
    ],
)
def test_targets_that_cannot_work_are_refused(layered, settings, message):
    assert message in log_of(layered.train(*settings, expect=Exit.BAD_INPUT))


def test_dora_refuses_a_weight_whose_norm_is_zero(layered):
    zeros = layered.file("zeros", layered.base | {"blocks.1.out.weight": torch.zeros(48, 48)})
    run = layered.train("lora.method=dora", f"model.pretrained={zeros}", expect=Exit.BAD_INPUT)
    assert "blocks.1.out.weight, and one of them is zero" in log_of(run)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["lora.factor=4"], 'without method = "lokr"'),
        (["lora.method=lokr", "lora.dropout=0.1"], "has no dropout"),
        (["lora.method=lokr", "lora.init=gaussian"], "which LoKr does not have"),
        (["helper_adapter.from=someone/adapter"], "so name a file in it"),
        (["helper_adapter.from=./a.safetensors", "helper_adapter.revision=main"], "is for a hub repository"),
        (["helper_adapter.from=./folder"], "or a file that ends in"),
    ],
)
def test_check_refuses_with_the_reason(layered, settings, message):
    assert message in check_error(layered.manifest, *settings)
