"""Short runs of the TTS recipe under each setting, and sampling and export from them."""

import json
import shutil

import pytest
import soundfile
import torch
from helpers import (
    DEMO,
    SHORT,
    STAGE1,
    STAGE2,
    cli,
    cli_with_workers,
    column,
    few_clips,
    log_of,
    results,
    resume,
    tensors,
    train,
)
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from runner.checkpoint.init_weights import of_network
from runner.errors import Exit
from runner.recipes.tts.model import Block
from runner.runs.store import Store
from runner.train import tasks
from runner.train.loop import Loop


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A store with a short run of both stages."""
    store = Store(tmp_path_factory.mktemp("runs"))
    return store, train(store, STAGE2, set_all=SHORT, run_id="base")


@pytest.fixture
def stage2(shared):
    return lambda *sets, **keywords: train(shared[0], STAGE2, *sets, set_all=SHORT, **keywords)


@pytest.fixture
def sample(shared, tmp_path):
    """`runner sample`, with its worker in this process."""
    return lambda *arguments: cli_with_workers("sample", shared[1].folder, "--out", tmp_path, *arguments)


def test_stage_2_takes_weights_and_normalization_from_stage_1(shared, stage2, tmp_path):
    run = stage2("optimizer.lr=0", f"data.uri={few_clips(tmp_path)}")
    parent = shared[0].find(run.status()["parent"]["run"])
    assert parent.folder.uri == shared[1].status()["parent"]["run"]
    torch.testing.assert_close({name: tensors(run)[name] for name in tensors(parent)}, tensors(parent), atol=0, rtol=0)
    assert run.checkpoint().state()["assets"]["latent_scale"] == parent.checkpoint().state()["assets"]["latent_scale"]


@pytest.mark.parametrize(("setting", "recomputed"), [("true", 3), ("0.5", 2)])
def test_activation_checkpointing_recomputes_and_changes_nothing(shared, stage2, monkeypatch, setting, recomputed):
    forward, in_backward = Block.forward, set()

    def counting(self, *arguments):
        if torch._C._current_graph_task_id() >= 0 and self.mlp.w1.weight.requires_grad:
            in_backward.add(self)
        return forward(self, *arguments)

    monkeypatch.setattr(Block, "forward", counting)
    assert results(stage2(f"train.activation_checkpointing={setting}")) == results(shared[1])
    assert len(in_backward) == recomputed


@pytest.mark.parametrize("compute", ["bf16", "fp16"])
def test_low_precision_follows_float32(shared, stage2, compute):
    run = stage2(f"precision.compute={compute}")
    assert column(run, "loss")[0] == pytest.approx(column(shared[1], "loss")[0], rel=0.02)
    assert column(run, "loss")[0] != column(shared[1], "loss")[0]
    assert {tensor.dtype for part in ("weights", "ema") for tensor in tensors(run, part).values()} == {torch.float32}


@pytest.mark.long
@pytest.mark.full
def test_compiled_training_follows_eager_and_resumes_exactly_without_compiling_again(store, monkeypatch):
    from torch._inductor.cpp_builder import CppBuilder
    from torch._inductor.utils import fresh_cache

    settings = (*SHORT, "train.steps=4", "model.blocks=1")
    torch._dynamo.reset()
    interrupted = train(store, STAGE1, *settings, "train.compile=true", stop_after=2)
    uninterrupted = train(store, STAGE1, *settings, "train.compile=true")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2
    eager = train(store, STAGE1, *settings)
    assert column(uninterrupted, "loss") == pytest.approx(column(eager, "loss"), rel=1e-4)
    assert tensors(uninterrupted).keys() == tensors(eager).keys()

    stored, built, build = interrupted.compiled.sizes(), [], CppBuilder.build
    monkeypatch.setattr(CppBuilder, "build", lambda self: built.append(self.get_target_file_path()) or build(self))
    torch._dynamo.reset()
    (graphs := torch._dynamo.utils.counters["aot_autograd"]).clear()
    with fresh_cache():
        assert results(resume(interrupted)) == results(uninterrupted)
    assert graphs["autograd_cache_hit"] == graphs["total"] >= 2 and not [file for file in built if file.endswith(".so")]
    assert interrupted.compiled.sizes() == stored


def test_fp8_is_emulated_with_a_notice_and_rejected_where_it_would_do_nothing(store):
    wide = (*SHORT, "model.width=256", "model.blocks=1")
    run, plain = (train(store, STAGE1, *wide, f"precision.fp8={on}") for on in ("true", "auto"))
    assert "5 layers compute in FP8, emulated" in log_of(run) and "fp8 false" in log_of(plain)
    assert column(run, "loss") == pytest.approx(column(plain, "loss"), rel=0.02)
    assert column(run, "loss") != column(plain, "loss") and tensors(run).keys() == tensors(run, "ema").keys()
    assert "no layer" in log_of(train(store, STAGE1, *SHORT, "precision.fp8=true", expect=Exit.BAD_INPUT))


def test_a_weight_of_0_trains_the_critic_and_leaves_the_generator_alone(stage2):
    idle = stage2("objective.adversarial.weight=0")
    without = stage2("unset=objective.adversarial", "unset=networks.critic")
    torch.testing.assert_close(of_network("model", tensors(idle)), of_network("model", tensors(without)))
    assert all(norm > 0 for norm in column(idle, "grad_norm/critic"))


@pytest.mark.parametrize(
    "setting",
    [
        *("objective.drop_both=0.9", "objective.drop_text=0.9", "objective.drop_speaker=0.8", "objective.whole_row=1"),
        *("objective.span_min=0.1", "objective.span_max=0.7", "objective.speaker_weight=1", "seed=1"),
        *("objective.adversarial.estimate=noise_plus_velocity", "objective.adversarial.features=live"),
        *("objective.adversarial.critic.dropout=0", "model.speaker.encoder.per_speaker=false", "ema.warmup=false"),
        *(
            "optimizer.groups.speaker.lr=0.1",
            "networks.critic.optimizer.lr=0.1",
            "networks.critic.schedule.warmup_steps=0",
        ),
    ],
)
def test_a_setting_takes_effect(shared, stage2, setting):
    assert column(stage2(setting), "loss") != column(shared[1], "loss")


def test_a_step_has_no_device_to_host_sync(stage2, monkeypatch):
    """On a GPU, each of the forbidden operations would block the host until the device catches up."""
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            seen.add(operation.overloadpacket.__name__)
            return operation(*arguments, **(keywords or {}))

    def watched(method):
        def run(*arguments):
            with Watch():
                return method(*arguments)

        return run

    for name in ("accumulate", "update"):
        monkeypatch.setattr(Loop, name, watched(getattr(Loop, name)))
    stage2("train.steps=9", "precision.compute=fp16", "train.micro_batch=2", stop_after=2)
    assert "_fused_adamw_" in seen and "_foreach_lerp_" in seen and any("scaled_dot_product" in name for name in seen)
    assert not seen & {"_local_scalar_dense", "item", "nonzero", "masked_select", "index", "is_nonzero", "equal"}


@pytest.mark.full
def test_sample_and_export_as_commands(shared, tmp_path):
    run = shared[1]
    result = cli("sample", run.folder, "--prompt", "one", "--prompt", "../two", "--out", tmp_path / "out")
    assert result.code == 0 and sorted(file.name for file in (tmp_path / "out").iterdir()) == ["0.wav", "1.wav"]
    assert "speaker" in result.out and soundfile.info(tmp_path / "out/0.wav").samplerate == 8000

    for which, part in (("ema", "ema"), ("live", "weights")):
        file = tmp_path / f"{which}.safetensors"
        assert cli("export", run.folder, "--format", "safetensors", "--weights", which, "--out", file).code == 0
        torch.testing.assert_close(load_file(file), of_network("model", tensors(run, part)), atol=0, rtol=0)
    assert "is a folder" in cli("export", run.folder, "--out", tmp_path).err
    assert "It has: 3" in cli("export", run.folder, "--step", "2", "--out", file).err
    assert "safetensors" in cli("export", run.folder, "--format", "onnx", "--out", file).err


def test_a_sample_depends_on_its_inputs_and_seed_alone(sample, tmp_path):
    def wav(*arguments):
        assert sample("--prompt", "one", *arguments).code == 0
        return (tmp_path / "0.wav").read_bytes()

    clip = DEMO / "clips/two_bass_0.flac"
    variants = [("--seed", "1"), ("--weights", "live"), ("--input", "speaker=tenor"), ("--input", "guidance=0")]
    variants += [("--input", "steps=3"), ("--input", f"voice={clip}")]
    assert wav() == wav("--prompt", "a longer neighbour")
    assert len({wav(), *(wav(*variant) for variant in variants)}) == len(variants) + 1

    wav("--input", "seconds=1")
    assert soundfile.info(tmp_path / "0.wav").duration == pytest.approx(1, abs=0.04)
    wav("--input", "seconds=1", "--input", f"audio={clip}", "--input", "audio_text=two")
    assert soundfile.info(tmp_path / "0.wav").duration == pytest.approx(1 + soundfile.info(clip).duration, abs=0.06)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "speaker=altoo"], 'Did you mean "alto"'),
        (["--input", "speaker=007"], 'no speaker "007"'),
        (["--input", "speakr=alto"], 'Did you mean "speaker"'),
        (["--input", "seconds=1e300"], "model.max_frames = 376 allows 12.0 s"),
        (["--input", "voice=missing.wav"], "does not exist"),
        (["--input", f"voice={STAGE1}"], "cannot be decoded"),
        (["--prompt", " "], "empty"),
        (["--prompt", "x" * 600], "602 tokens"),
    ],
)
def test_sample_refuses_before_it_writes(sample, tmp_path, arguments, message):
    result = sample("--prompt", "one", *arguments)
    assert result.code == 2 and message in result.err and not list(tmp_path.iterdir())


def test_a_wrong_speaker_for_the_samples_is_found_before_training(stage2):
    status = stage2("sample.speaker=nobody", expect=Exit.BAD_INPUT).status()
    assert status["step"] == 0 and 'no speaker "nobody"' in status["message"]


def test_samples_during_training_are_listed_with_their_prompts(stage2):
    run = stage2("sample.every=2", 'sample.prompts=["a/b", "nine"]', "sample.speaker=bass")
    assert run.samples.names() == ["step-00000002", "step-00000003"]
    index = json.loads((run.samples / "step-00000002/index.json").read())
    assert [(entry["file"], entry["prompt"]) for entry in index] == [("0.wav", "a/b"), ("1.wav", "nine")]


def test_a_run_samples_without_its_data_or_cache(store, tmp_path):
    run = train(store, STAGE2, set_all=[*SHORT, f"data.uri={few_clips(tmp_path / 'data')}"])
    shutil.rmtree(tmp_path / "data")
    store.cache.remove()
    sampler = run.latest().spec.manifest.sample.dump() | {"prompts": ["one"]}
    assert tasks.sample(run.folder.uri, None, sampler, str(tmp_path))["files"][0]["file"] == "0.wav"
