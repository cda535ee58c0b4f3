"""`init.from` an adapter file, which decides the keys of `[lora]` that the manifest does not state."""

import json
from unittest import mock

import fsspec
import pytest
import torch
from adapters import PROMPT, Layered, last_sample, outputs
from helpers import cli_with_workers, log_of, options, replays_exactly, resume, tensors

from runner.agent.join import enter
from runner.agent.node import Node
from runner.errors import Exit, UserError
from runner.launch import adapter_settings
from runner.launch.local import LocalLauncher
from runner.manifest.resolve import resolve
from runner.processes import StopFlag

MIXED = {"blocks.0.q": 2, "blocks.0.k": 3, "blocks.0.image": 1, "blocks.1.image": 2, "head": 1}
STILL = ("optimizer.lr=0", "train.steps=1")


@pytest.fixture(scope="module")
def layered(tmp_path_factory):
    return Layered(tmp_path_factory.mktemp("imported"))


@pytest.fixture
def mixed(layered):
    """A file with mixed ranks, convolutions and separate q and k, and the outputs that it should give."""
    adapter, merged = layered.lora(MIXED)
    return layered.file("mixed", adapter), pytest.approx(outputs(merged), abs=1e-5)


def lora_of(run):
    return run.latest().spec.manifest.lora


def test_the_file_decides_and_no_later_command_needs_it(layered, mixed, tmp_path):
    file, expected = mixed
    given = ("--set", f"init.from={file}", "--runs", layered.store.folder)
    said = 'sets lora.rank = 3, lora.targets = ["blocks.0.q", "blocks.0.k", "blocks.*.image", "head"], '
    said += "lora.convolutions = true, lora.share_fused = false."
    assert said in cli_with_workers("check", layered.manifest, "--model", *given).out
    assert said in cli_with_workers("sample", layered.manifest, "--prompt", PROMPT, "--out", tmp_path, *given).out
    assert json.loads((tmp_path / "0.json").read_text()) == expected
    assert said in cli_with_workers("launch", layered.manifest, "--run-id", "a", *given, *options("--set", STILL)).out
    assert last_sample(layered.store.run("a")) == expected

    run = layered.train(f"init.from={file}")
    assert tensors(run)["model/head.lora_B.weight"].all(), "the padding trains too"
    file.unlink()
    replays_exactly(run, 2)
    assert outputs(layered.exported(run)) == pytest.approx(last_sample(run), abs=1e-5)
    assert cli_with_workers("fork", run.folder, "--set", "train.steps=4", *given[2:]).code == 0
    # `runner job` resolves the manifest anew, and compares it with the run.
    spec = resolve(layered.manifest, [f"init.from={file}"])
    assert enter(spec, layered.store, run.id, "again", Node(), StopFlag()) == Exit.FINISHED


def test_a_file_that_only_the_nodes_see_is_read_there(layered, mixed):
    file, expected = mixed
    with mock.patch.object(LocalLauncher, "nodes_alone_see", lambda _, uri: uri == str(file)):
        run = layered.train(f"init.from={file}", *STILL)
    assert run.latest().record["spec"]["manifest"]["lora"] is None and "sets lora.rank = 3" in log_of(run)
    file.unlink()
    assert last_sample(resume(run, "train.steps=2")) == expected and lora_of(run).rank == 3


@pytest.mark.exhaustive
def test_an_earlier_stage_that_starts_from_a_file_is_trained_once(layered, mixed):
    file, expected = mixed
    stage = layered.folder / "stage.toml"
    stage.write_text(f'extends = "layered.toml"\ninit.from = "{file}"\n')
    first, second = (layered.train(f"init.from={stage}", set_all=STILL) for _ in range(2))
    assert last_sample(first) == expected and "Reusing the finished run" in log_of(second)


@pytest.mark.exhaustive
def test_a_remote_pickled_file_is_read(layered):
    adapter, merged = layered.lora(MIXED)
    with fsspec.open("memory://adapters/adapter_model.bin", "wb") as stream:
        torch.save(adapter, stream)
    run = layered.train("init.from=memory://adapters/adapter_model.bin", *STILL)
    assert last_sample(run) == pytest.approx(outputs(merged), abs=1e-5)


@pytest.mark.exhaustive
def test_whole_weights_start_no_worker_and_add_no_lora(layered):
    with mock.patch.object(adapter_settings, "run_task", side_effect=AssertionError):
        run = layered.train(f"init.from={layered.folder}/base.safetensors", *STILL)
    assert lora_of(run) is None and run.latest().record["spec"].keys() == {"manifest", "parent"}


def test_stated_keys_may_leave_room_for_more_than_the_file_has(layered):
    adapter, merged = layered.lora({"blocks.1.k": 2})
    stated = ("lora.rank=5", "lora.alpha=2", 'lora.targets=["blocks.*"]')
    run = layered.train(f"init.from={layered.file('k', adapter)}", *stated, *STILL)
    assert last_sample(run) == pytest.approx(outputs(merged), abs=1e-5)
    assert lora_of(run).share_fused and tensors(run)["model/blocks.1.q.lora_A.weight"].shape == (5, 48)


@pytest.mark.parametrize(
    "settings",
    [
        ("lora.method=lokr", "lora.factor=3"),
        *(
            pytest.param((f"lora.method={method}",), marks=pytest.mark.exhaustive)
            for method in ("lora", "dora", "lokr")
        ),
    ],
)
def test_each_method_is_recognized(layered, settings):
    first = layered.train("lora.rank=2", "lora.convolutions=true", *settings)
    adapter = {key.removeprefix("model/"): tensor for key, tensor in tensors(first).items()}
    adapter |= {key.replace(".q.", ".k."): tensor for key, tensor in adapter.items() if ".q.lora_A" in key}
    start = f"init.from={layered.file('method', adapter)}"
    assert lora_of(layered.train(start, *STILL)) == lora_of(first)
    for wider in ("lora.rank=3", "lora.rank=16"):
        run = layered.train(start, *STILL, wider, "lora.alpha=5")
        assert last_sample(run) == pytest.approx(last_sample(first), abs=1e-5)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lora.rank=2", "have the rank 3, but lora.rank is 2"),
        ('lora.targets=["blocks.*"]', "head is not among lora.targets"),
        ("lora.convolutions=false", "lora.convolutions is false"),
        ("lora.share_fused=true", "blocks.0.k has an A of its own"),
        ("lora.method=dora", 'method is "lora", but lora.method is "dora"'),
    ],
)
def test_a_stated_key_that_contradicts_the_file_is_refused(layered, mixed, setting, message):
    with pytest.raises(UserError, match=message):
        layered.train(f"init.from={mixed[0]}", setting)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k.replace("head", "tail"): v for k, v in t.items()}, "tail is not in the model"),
        (lambda t: {k.replace("head", "first"): v for k, v in t.items()}, "adapter of first does not fit"),
        (lambda t: t | {"head.lora_A.weight": torch.ones(())}, "adapter of head does not fit"),
        (lambda t: {k: v for k, v in t.items() if k != "head.lora_B.weight"}, "lack some of their adapter's tensors"),
        (lambda t: t | {"head.lora_magnitude_vector.weight": torch.ones(1)}, "but has dora and lora"),
    ],
)
def test_a_file_that_does_not_fit_the_model_is_refused(layered, change, message):
    with pytest.raises(UserError, match=message):
        layered.train(f"init.from={layered.file('wrong', change(layered.lora(MIXED)[0]))}")


@pytest.mark.exhaustive
def test_layers_that_the_model_lacks_may_be_allowed(layered):
    adapter = {key.replace("head", "tail"): tensor for key, tensor in layered.lora(MIXED)[0].items()}
    run = layered.train(f"init.from={layered.file('tail', adapter)}", 'init.allow_unused=["tail.*"]', *STILL)
    assert lora_of(run).targets == ["blocks.0.q", "blocks.0.k", "blocks.*.image"]


@pytest.mark.exhaustive
def test_an_adapter_on_a_base_without_weights_starts_with_a_warning(layered, mixed):
    run = layered.train(f"init.from={mixed[0]}", "unset=model.pretrained", *STILL)
    assert "Warning: the file holds only an adapter, and the base model has random weights." in log_of(run)
