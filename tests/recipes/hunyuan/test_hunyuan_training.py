"""Training runs on tiny models in the published layout, compared with diffusers' own pipeline."""

import copy
import json
import shutil
from types import SimpleNamespace
from unittest import mock

import diffusers
import numpy as np
import published
import pytest
import torch
from helpers import (
    HUNYUAN,
    HUNYUAN_BASE,
    INPUTS,
    ROOT,
    check_error,
    cli,
    cli_with_workers,
    column,
    log_of,
    options,
    replays_exactly,
    resume,
    tensors,
    train,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from short_runs import HUNYUAN_BRIEF as BRIEF
from short_runs import HUNYUAN_LORA as LORA

from benchmarks.word_tokenizer import WORDS
from runner.checkpoint.init_weights import all_weights
from runner.diffusion.attention import Prompts
from runner.distributed.world import World
from runner.errors import Exit, UserError
from runner.hub import folders
from runner.hub.adapter_writing import DIFFUSERS_FILE
from runner.hub.revisions import PinnedRevisions, PretrainedFolder
from runner.manifest.fields import path_settings
from runner.manifest.resolve import resolve
from runner.media.video import read_video
from runner.models.materialize import MaterializedModel
from runner.models.meta_model import MetaModel
from runner.parallel.ddp import DDPEngine
from runner.plugin import SamplerSpec
from runner.recipes.hunyuan.adapter_names import all_adapters
from runner.recipes.hunyuan.convert import KOHYA_FILE
from runner.recipes.hunyuan.data import BLACK_IMAGE
from runner.recipes.hunyuan.sampler import denoise
from runner.runs.store import Store
from runner.storage import Location
from runner.train import tasks
from runner.train.precision import PrecisionPolicy

CPU = torch.device("cpu")
IMAGE = ROOT / "runner/demo/video/red_square.png"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hunyuan")
    pipeline, settings = published.hunyuan(folder / "published")
    assert len(list(folder.glob("published/transformer/*.safetensors"))) > 1
    return SimpleNamespace(folder=folder, pipeline=pipeline, settings=(*BRIEF, *settings), store=Store(folder / "runs"))


@pytest.fixture(scope="module")
def adapted(tiny):
    return train(tiny.store, HUNYUAN_BASE, *tiny.settings, *LORA)


def network_of(run):
    manifest, world = run.latest().spec.manifest, World(CPU)
    plan, weights = (
        MetaModel(manifest, "model", PrecisionPolicy("fp32", False, CPU), world.sequence),
        all_weights(run, run.checkpoint(), "live", manifest.lora),
    )
    MaterializedModel(plan, DDPEngine(plan.network, world), weights).load(weights)
    return plan.network.eval()


def exported(run, layout, out):
    tasks.export(run.folder.uri, run.checkpoint().step, layout, "auto", str(out))
    return out


@torch.no_grad()
def outputs(network, channels=4):
    """Return the output of our network or of diffusers' for a fixed batch with padded text."""
    torch.manual_seed(1)
    x, context, pooled = torch.randn(2, channels, 3, 4, 6), torch.randn(2, 5, 16), torch.randn(2, 16)
    time, mask, guidance = torch.tensor([900.0, 300]), torch.arange(5) < torch.tensor([[5], [3]]), torch.full((2,), 6e3)
    if isinstance(network, diffusers.ModelMixin):
        return network(x, time, context, mask, pooled, guidance).sample
    return network(x, time, Prompts(context, mask, pooled), guidance)


def assert_diffusers_reproduces(run, tiny, out, caplog):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tiny.folder / "published")
    before = outputs(pipeline.transformer)
    diffusers.utils.logging.enable_propagation()
    caplog.clear()
    pipeline.load_lora_weights(str(exported(run, "diffusers", out)))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    loaded = {key.replace(".default_0", "") for key in pipeline.transformer.state_dict() if "lora_" in key}
    assert {f"transformer.{key}" for key in loaded} == load_file(out / DIFFUSERS_FILE).keys()
    after = outputs(pipeline.transformer)
    assert (after - before).abs().max() > 0.05
    torch.testing.assert_close(after, outputs(network_of(run)), atol=1e-5, rtol=0)


def test_diffusers_loads_the_adapter_and_reproduces_our_output(tiny, adapted, tmp_path, caplog):
    assert_diffusers_reproduces(adapted, tiny, tmp_path, caplog)


@pytest.mark.exhaustive
@pytest.mark.long
def test_diffusers_reproduces_our_output_after_a_compiled_and_sharded_run(tiny, adapted, tmp_path, caplog):
    sharded = ("parallel.type=fsdp", "parallel.processes_per_node=2", "train.compile=true", "train.global_batch=4")
    run = train(tiny.store, HUNYUAN_BASE, *tiny.settings, *LORA, *sharded, "train.activation_checkpointing=true")
    assert_diffusers_reproduces(run, tiny, tmp_path, caplog)


@pytest.mark.parametrize(("layout", "file"), [("kohya", KOHYA_FILE), ("diffusers", DIFFUSERS_FILE)])
def test_an_adapter_is_exported_in_the_dtype_asked_for(adapted, tmp_path, layout, file):
    for dtype in ("fp32", "fp16"):
        tasks.export(adapted.folder.uri, None, layout, "auto", str(tmp_path / dtype), dtype)
    exact, half = (load_file(tmp_path / dtype / file) for dtype in ("fp32", "fp16"))
    assert {tensor.dtype for tensor in exact.values()} == {torch.float32}
    torch.testing.assert_close(half, {key: tensor.half() for key, tensor in exact.items()}, atol=0, rtol=0)


def test_the_kohya_file_holds_the_weight_changes(tiny, adapted, tmp_path):
    kohya = load_file(exported(adapted, "kohya", tmp_path) / KOHYA_FILE)
    merged, base = (
        load_file(exported(adapted, "safetensors", tmp_path / "all.safetensors")),
        tiny.pipeline.transformer.state_dict(),
    )
    assert {tensor.dtype for tensor in kohya.values()} == {torch.bfloat16}
    for name, layers in all_adapters(1, 1, 1).items():
        stem = f"Hunyuan_video_I2V_lora_{name.replace('.', '_')}"
        down, up, alpha = (
            kohya.pop(f"{stem}.{key}").float() for key in ("lora_down.weight", "lora_up.weight", "alpha")
        )
        change = torch.cat([merged.pop(f"{layer}.weight") - base.pop(f"{layer}.weight") for layer in layers])
        assert alpha.shape == () and alpha == 2
        torch.testing.assert_close(up @ down, change, atol=float(change.abs().max()) / 50, rtol=0)
    assert not kohya
    torch.testing.assert_close(merged, base, atol=0, rtol=0)


def test_a_run_holds_only_its_adapters_resumes_exactly_and_loads_no_encoder_again(tiny):
    run = train(tiny.store, HUNYUAN_BASE, *tiny.settings, *LORA, "seed=1")
    assert not run.checkpoints.frozen.folder.exists()
    assert sum(".lora_A." in key for key in tensors(run)) == len(all_adapters(1, 1, 1))
    with mock.patch.object(PretrainedFolder, "load", autospec=True, side_effect=PretrainedFolder.load) as load:
        replays_exactly(run, 2)
    assert [call.args[1] for call in load.call_args_list] == [diffusers.AutoencoderKLHunyuanVideo], "for the sample"


def test_a_changed_base_stops_a_resume(tiny, tmp_path):
    shutil.copytree(tiny.folder / "published", tmp_path / "copy")
    run = train(tiny.store, HUNYUAN_BASE, *tiny.settings, *LORA, f"model.pretrained={tmp_path}/copy", stop_after=1)
    shard = min(tmp_path.glob("copy/transformer/*.safetensors"))
    save_file({key: values + 1 for key, values in load_file(shard).items()}, shard)
    assert "copy/transformer has changed" in log_of(resume(run, expect=Exit.BAD_INPUT))


@pytest.mark.parametrize(
    ("layout", "file", "error"), [("kohya", KOHYA_FILE, 0.05), ("diffusers", DIFFUSERS_FILE, 1e-5)]
)
def test_a_warm_start_from_either_file_under_another_alpha(tiny, adapted, tmp_path, layout, file, error):
    start = f"init.from={exported(adapted, layout, tmp_path) / file}"
    run = train(tiny.store, HUNYUAN_BASE, *tiny.settings, "lora.rank=2", start, "optimizer.lr=0", "train.steps=1")
    torch.testing.assert_close(outputs(network_of(run)), outputs(network_of(adapted)), atol=error, rtol=0)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda t: t, ("lora.rank=1",), "have the rank 2, but lora.rank is 1"),
        (lambda t: {k.replace("transformer.", "unet."): v for k, v in t.items()}, LORA, "is not in the model"),
        (lambda t: {k: v for k, v in t.items() if "proj_out.lora_B" not in k}, LORA, "only one of its two factors"),
        (
            lambda t: {k: v + ("to_k.lora_A" in k) for k, v in t.items()},
            ("lora.share_fused=true",),
            "has an A of its own",
        ),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny, adapted, tmp_path, change, settings, message):
    file = exported(adapted, "diffusers", tmp_path) / DIFFUSERS_FILE
    save_file(change(load_file(file)), tmp_path / "other.safetensors")
    settings = (*tiny.settings, *settings, f"init.from={tmp_path}/other.safetensors")
    with pytest.raises(UserError, match=message):
        train(tiny.store, HUNYUAN_BASE, *settings)


@pytest.mark.parametrize(("file", "settings", "rank"), [("musubi", (), 8), ("pipe", ("unset=lora",), 4)])
def test_another_trainers_file_starts_at_the_base_plus_its_update(tiny, file, settings, rank):
    stored = load_file(path := INPUTS / f"lora-names/{file}.safetensors")
    settings += (f"init.from={path}", "optimizer.lr=0", "train.steps=1")
    run = train(tiny.store, HUNYUAN, *tiny.settings, *settings)
    lora = run.latest().spec.manifest.lora
    assert lora.rank == rank and lora.targets == [f"transformer_blocks.0.attn.to_{part}" for part in "qkv"]

    *alpha, down, up = (stored[key].float() for key in sorted(stored))
    update, expected = up @ down * (alpha[0] / len(down) if alpha else 1), copy.deepcopy(tiny.pipeline.transformer)
    for layer, part in zip(lora.targets, update.chunk(3), strict=True):
        expected.get_submodule(layer).weight.data += part
    assert (outputs(expected) - outputs(tiny.pipeline.transformer)).abs().max() > 1e-3
    torch.testing.assert_close(outputs(network_of(run)), outputs(expected), atol=1e-5, rtol=0)


def test_sizes_that_differ_from_the_published_config_are_refused(tiny):
    run = train(tiny.store, HUNYUAN_BASE, *tiny.settings, "model.rotary=[6,6,4]", expect=Exit.BAD_INPUT)
    assert "rope_axes_dim is [4, 6, 6] in config.json and [6, 6, 4] in the manifest" in log_of(run)


@pytest.mark.parametrize("words", [0, 7, 251, 252, 254, 300])
@pytest.mark.parametrize("stride", [2, 4])
@torch.no_grad()
def test_the_context_is_that_of_diffusers_pipeline(tiny, words, stride):
    encoder = resolve(HUNYUAN_BASE, tiny.settings).manifest.model.text.build(PinnedRevisions({}), CPU)
    caption, image = " ".join((WORDS.split() * 30)[:words]), Image.open(IMAGE)
    context, pooled, mask = tiny.pipeline.encode_prompt(image, caption, image_embed_interleave=stride)
    torch.testing.assert_close(encoder.context(caption, image, stride), context[0, mask[0].bool()])
    torch.testing.assert_close(encoder.pooled(caption), pooled[0])


@torch.no_grad()
def test_special_tokens_in_a_caption_are_plain_text(tiny):
    encoder = resolve(HUNYUAN_BASE, tiny.settings).manifest.model.text.build(PinnedRevisions({}), CPU)
    torch.testing.assert_close(
        *(encoder.context(text, BLACK_IMAGE, 4) for text in ("<image> {} <|eot_id|>", "< image > { } < | eot_id | >"))
    )


@pytest.mark.parametrize(("conditioning", "true_guidance"), [("token_replace", 1.0), ("latent_concat", 2.5)])
def test_full_fine_tuning_exports_a_transformer_with_which_diffusers_samples_as_we_do(
    store, tmp_path, conditioning, true_guidance
):
    pipeline, settings = published.hunyuan(tmp_path / "published", conditioning)
    run = train(store, HUNYUAN_BASE, *BRIEF, *settings, "optimizer.lr=1e-3")
    before = outputs(pipeline.transformer, pipeline.transformer.config.in_channels)
    with mock.patch.object(folders, "SHARD_BYTES", 200_000):
        out = exported(run, "diffusers", tmp_path / "out")
    pipeline.transformer = type(pipeline.transformer).from_pretrained(out / "transformer")
    assert (outputs(pipeline.transformer, pipeline.transformer.config.in_channels) - before).abs().max() > 0.01

    caption, negative = "a red square grows", "blue" if true_guidance != 1 else ""
    inputs = {"image": str(IMAGE), "steps": 3, "true_guidance": true_guidance, "negative_prompt": negative}
    spec, manifest = SamplerSpec.of("hunyuan_euler", **inputs), run.latest().spec.manifest
    sampler, noise = spec.build(manifest, run.checkpoint().state()["assets"], CPU), torch.randn(1, 4, 2, 4, 4)
    sampler.check(caption)
    with torch.no_grad():
        ours = denoise(
            network_of(run), noise, sampler._conditioning[caption], spec, replace=manifest.model.replaces_tokens
        )
    guidance = {"guidance_scale": 6.0, "true_cfg_scale": true_guidance, "negative_prompt": negative or None}
    shape = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 3}
    theirs = pipeline(Image.open(IMAGE), caption, latents=noise, output_type="latent", **guidance, **shape).frames
    # With "latent_concat", the pipeline drops the first frame.
    torch.testing.assert_close(ours[:, :, -theirs.shape[2] :], theirs, atol=1e-4, rtol=0)
    assert "holds only a LoRA" in cli("export", run.id, "--format", "kohya", "--out", tmp_path / "kohya").err


def test_the_originals_raw_and_prepared_data_train_as_they_are(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("raw", "prepared"):
        (tmp_path / name).mkdir()
    for number, name in enumerate(("red_square_left_0", "blue_cross_up_1")):
        shutil.copy(ROOT / f"runner/demo/video/moving/{name}.mp4", "raw")
        record = {"video_path": f"raw/{name}.mp4", "raw_caption": {"long caption": name.replace("_", " ")}}
        (tmp_path / f"raw/{number}.json").write_text(json.dumps(record))
        pixels = read_video(Location.of(record["video_path"]), 5).frames.transpose(0, 1)[None] / 127.5 - 1
        with torch.no_grad():
            np.save(f"prepared/{name}.npy", tiny.pipeline.vae.encode(pixels).latent_dist.mode().half().numpy())
        record = {"video_id": name, "npy_save_path": f"prepared/{name}.npy", "prompt": name.replace("_", " ")}
        (tmp_path / f"prepared/{number}.json").write_text(json.dumps(record), "utf-8-sig")
    (tmp_path / "clips.list").write_text("raw/0.json\nraw/1.json\n")
    shared = (*tiny.settings, *LORA, "data.take=1.0", "data.root=.", "data.order.type=window")
    raw = train(tiny.store, HUNYUAN_BASE, *shared, "data.uri=clips.list")
    prepared = train(tiny.store, HUNYUAN_BASE, *shared, "data.uri=prepared", "model.reads=latents")
    assert column(prepared, "loss") == pytest.approx(column(raw, "loss"), rel=2e-3)


@pytest.mark.full
def test_the_demo_trains_on_real_video_and_samples_from_an_image(store, real_data, tmp_path):
    run = train(
        store,
        HUNYUAN,
        set_all=(*BRIEF, "data.take=1.0", "train.steps=20", f"data.uri={real_data}/video", "optimizer.lr=3e-3"),
    )
    base = store.find("hunyuan-base")
    assert sum(column(base, "loss")[-5:]) < 0.8 * sum(column(base, "loss")[:5])
    inputs = options("--input", [f"image={IMAGE}", "frames=3", "width=48", "height=16"])
    result = cli("sample", run.id, "--prompt", "a car", *inputs, "--out", tmp_path / "out")
    assert result.code == 0, result.err
    assert read_video(Location.of(tmp_path / "out/0.mp4"), 99).frames.shape == (3, 3, 16, 48)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.vae.time=4", "model.pixel_frames=8"], "such as 5 or 9"),
        (["model.pixel_frames=1"], "scores only the frames after the first"),
        (["data.buckets.sizes=[[36,32]]"], "takes multiples of 8"),
        (["model.rotary=[8,8,4]"], "does not add up"),
        (['sample.prompts=["a"]'], "need a first frame"),
        (["sample.negative_prompt=blurry"], "would do nothing"),
        (["model.heads=2"], "were trained with 4"),
    ],
)
def test_check_names_the_mistake(settings, message):
    assert message in check_error(HUNYUAN, *settings)


def test_each_prompt_has_its_own_image_and_samples_come_at_listed_steps(tiny, tmp_path):
    Image.new("RGB", (32, 32), "blue").save(tmp_path / "blue.png")
    images, prompts = f'images=["{IMAGE}", "{tmp_path}/blue.png"]', 'sample.prompts=["a car", "a car"]'
    with mock.patch.object(
        PretrainedFolder, "load_model", autospec=True, side_effect=PretrainedFolder.load_model
    ) as loads:
        run = train(tiny.store, HUNYUAN_BASE, *tiny.settings, *LORA, prompts, f"sample.{images}", "sample.at_steps=[1]")
    assert run.samples.names() == ["step-00000001", "step-00000004"]
    assert sum("Llava" in call.args[1].__name__ for call in loads.call_args_list) <= 2, "the prompts share it"
    assert str(tmp_path / "blue.png") in dict(map(reversed, path_settings(run.latest().spec.manifest)))

    def sample(*inputs):
        arguments = (*options("--prompt", ["a car"] * 2), *options("--input", inputs), "--out", tmp_path / "out")
        return cli_with_workers("sample", run.folder, *arguments)

    assert sample(f"image={IMAGE}").code == 0
    same = [(tmp_path / f"out/{n}.mp4").read_bytes() == (run.samples / f"step-00000004/{n}.mp4").read() for n in (0, 1)]
    assert same == [True, False]
    assert "has 1 entries for 2 prompts" in sample(f'images=["{IMAGE}"]').err and "--input image=" in sample().err
