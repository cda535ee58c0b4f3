"""The frozen LoRA that is active in the losses, but not in samples or exports."""

import json
from unittest import mock

import pytest
import torch
from adapters import Layered, last_sample, outputs
from helpers import cli_with_workers, column, log_of, replays_exactly, tensors

from runner.errors import Exit, UserError

RANKS = {"blocks.0.q": 2, "blocks.0.line": 1, "blocks.1.image": 3, "blocks.1.video": 2, "first": 4}
HELD_OUT = ("data.held_out=0.3", "eval.weights=ema")


@pytest.fixture(scope="module")
def layered(tmp_path_factory):
    return Layered(tmp_path_factory.mktemp("helper"))


@pytest.mark.parametrize(
    "trained",
    [pytest.param((), marks=pytest.mark.exhaustive), ("lora.rank=2", "lora.convolutions=true")],
    ids=["full", "lora"],
)
def test_the_helper_is_in_the_losses_and_in_nothing_else(layered, trained):
    adapter, merged = layered.lora(RANKS)
    file = layered.file("helper", adapter)
    run = layered.train(*trained, *HELD_OUT, f"helper_adapter.from={file}", "optimizer.eps=1e-4")
    same = layered.train(
        *trained, *HELD_OUT, f"model.pretrained={layered.file('merged', merged)}", "optimizer.eps=1e-4"
    )
    for ours, expected in zip(run.metrics(), same.metrics(), strict=True):
        losses = [key for key in expected if "loss" in key]
        assert [ours[key] for key in losses] == pytest.approx([expected[key] for key in losses], rel=1e-4)
    assert tensors(run).keys() == tensors(same).keys() and any("eval/loss" in record for record in run.metrics())

    exported, with_helper = layered.exported(run), layered.exported(same)
    without = {key: with_helper[key] - merged[key] + weight for key, weight in layered.base.items()}
    torch.testing.assert_close(exported, without, atol=1e-4, rtol=0)
    assert last_sample(run) == pytest.approx(outputs(exported), abs=1e-5)
    assert last_sample(run) != pytest.approx(last_sample(same), abs=0.01)

    file.unlink()
    replays_exactly(run, 2)
    offline = json.loads(cli_with_workers("eval", run.folder, "--json").out)
    assert offline["loss"] == pytest.approx(run.metrics()[-1]["eval/loss"])


@pytest.mark.exhaustive
def test_a_run_that_starts_from_another_does_not_inherit_its_helper(layered):
    file = layered.file("inherited", layered.lora(RANKS)[0])
    first = layered.train("lora.rank=2", f"helper_adapter.from={file}", "train.steps=1", "optimizer.lr=0")
    second, plain = (layered.train("lora.rank=2", "train.steps=1", *init) for init in ([f"init.from={first.id}"], []))
    assert column(second, "loss") == column(plain, "loss") != column(first, "loss")


def test_a_helper_comes_from_the_hub(layered):
    snapshot = layered.folder / "snapshots/abc123"
    snapshot.mkdir(parents=True)
    file = layered.file("snapshots/abc123/adapter_model", layered.lora(RANKS)[0])
    keys = ("from=someone/adapter", "file=adapter_model.safetensors", "revision=v1")
    with mock.patch("huggingface_hub.hf_hub_download", return_value=str(file)) as download:
        run = layered.train("train.steps=1", *(f"helper_adapter.{key}" for key in keys))
    assert download.call_args_list[0] == mock.call("someone/adapter", "adapter_config.json", revision="v1")
    assert download.call_args == mock.call("someone/adapter", "adapter_model.safetensors", revision="abc123")
    assert "is added to 5 layers" in log_of(run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k.replace("first", "frist"): v for k, v in t.items()}, "frist is not a layer that can have"),
        (lambda t: {k.replace("first", "head"): v for k, v in t.items()}, "adapter of head does not fit"),
        (lambda t: {"head.weight": torch.ones(1)}, "holds no plain LoRA"),
    ],
)
def test_a_helper_that_does_not_fit_is_refused(layered, change, message):
    file = layered.file("wrong", change(layered.lora(RANKS)[0]))
    assert message in log_of(layered.train(f"helper_adapter.from={file}", expect=Exit.BAD_INPUT))


def test_a_missing_helper_is_reported_before_a_run_exists(layered):
    with pytest.raises(UserError, match=r"helper_adapter.from: .* does not exist"):
        layered.train("helper_adapter.from=./absent.safetensors")
