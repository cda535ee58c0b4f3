"""Whole runs of the diffusers recipe: every family, the strategies, and the mistakes that users make."""

import itertools
import json
import shutil
import textwrap

import pytest
import torch
from diffusers_runs import CASES, FRAMES, HEIGHT, WIDTH, photo, small_references, write_case, write_clip
from helpers import (
    ROOT,
    cli,
    cli_with_workers,
    column,
    log_of,
    options,
    pixels_of,
    replays_exactly,
    resume,
    tensors,
    train,
)
from pipelines import tiny_pipeline
from rotation import commit_number, marked, rotate

from runner.errors import Exit, UserError
from runner.runs.store import Store

LORA = ("lora.rank=2", "lora.convolutions=false")
EVALUATED = ("data.held_out=0.25", "eval.every=4")
EVERYDAY = ("flux", "wan22_i2v")
IN_CI = rotate([name for name in CASES if name not in EVERYDAY], 3, commit_number())


@pytest.mark.parametrize("name", marked(CASES, IN_CI, everyday=EVERYDAY))
def test_a_lora_trains_evaluates_samples_and_resumes_exactly(store, tmp_path, name):
    manifest, settings = write_case(name, tmp_path)
    is_ddpm = CASES[name].pipeline == "ddpm"
    dropout = () if is_ddpm else ("model.augment.drop_caption=0.3",)
    with small_references():
        run = train(store, manifest, *settings, *LORA, *EVALUATED, *dropout, "train.activation_checkpointing=true")
        replays_exactly(run, 2)
    saved = tensors(run)
    assert all(".lora_" in key for key in saved) and any(saved[key].any() for key in saved if "lora_B" in key)
    assert run.metrics()[-1]["eval/loss"] > 0
    (entry,) = json.loads((run.samples / "step-00000004/index.json").read())
    shape = pixels_of(run.samples / "step-00000004" / entry["file"]).shape
    assert is_ddpm or shape == ((FRAMES,) if name.startswith("wan") else ()) + (3, HEIGHT, WIDTH)


LAYOUTS = {
    "ddp": ("type=ddp", "processes_per_node=2"),
    "fsdp": ("type=fsdp", "processes_per_node=3"),
    "zero2": ("type=deepspeed", "zero_stage=2", "processes_per_node=2"),
    "zero3": ("type=deepspeed", "zero_stage=3", "processes_per_node=2"),
}
_FAMILIES = (
    "flux",
    "flux2_klein_edit",
    "qwen_image_edit_plus",
    "krea2",
    "z_image",
    "wan22",
    "wan_i2v",
    "sd3",
    "sdxl",
    "ddpm",
)
STRATEGY_CASES = list(itertools.product(_FAMILIES, LAYOUTS, ("lora", "full")))


@pytest.mark.parametrize(
    ("name", "layout", "trained"), marked(STRATEGY_CASES, rotate(STRATEGY_CASES, 1, commit_number()))
)
def test_several_ranks_match_one_process_and_resume_exactly(tmp_path, name, layout, trained):
    manifest, settings = write_case(name, tmp_path)
    settings += [*(LORA if trained == "lora" else ()), *EVALUATED, "train.global_batch=3", "train.micro_batch=1"]
    store = Store(tmp_path / "runs")
    with small_references():
        alone = train(store, manifest, *settings)
    run = train(store, manifest, *settings, *(f"parallel.{key}" for key in LAYOUTS[layout]), around=small_references)
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), rel=1e-3)
    assert column(run, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=1e-2)
    assert run.metrics()[-1]["eval/loss"] == pytest.approx(alone.metrics()[-1]["eval/loss"], rel=1e-3)
    replays_exactly(run, 2, around=small_references)


def test_a_full_fine_tune_without_the_cache_equals_one_with_it_and_saves_no_position_table(store, tmp_path):
    manifest, settings = write_case("sd3", tmp_path)
    settings += ["model.augment={flip=true, tag_orders=3, drop_caption=0.3}", "unset=sample"]
    cached, on_the_fly = (train(store, manifest, *settings, f"data.cache={cache}") for cache in ("true", "false"))
    assert column(on_the_fly, "loss") == column(cached, "loss")
    assert "model/proj_out.weight" in tensors(cached) and "model/pos_embed.pos_embed" not in tensors(cached)


def test_a_video_model_trains_on_images_and_videos_and_an_image_model_says_what_it_leaves_out(store, tmp_path):
    manifest, settings = write_case("flux", tmp_path)
    (tmp_path / "data/metadata.jsonl").unlink()
    write_clip(tmp_path / "data/clip.mp4", 12)
    common = (*settings, "model.trigger=sks", "train.steps=3", "unset=sample")
    log = log_of(train(store, manifest, *common))
    assert "4 rows for training" in log and "a video, and this model trains on images" in log and "clip.mp4" in log
    log = log_of(train(store, manifest, *common, f"model.pretrained={tiny_pipeline('wan')}", "model.pixel_frames=5"))
    assert "5 rows for training" in log and "are in no window" in log
    shutil.copy(tmp_path / "data/0.png", tmp_path / "data/clip.png")
    with pytest.raises(UserError, match="clip names both an image and a video"):
        train(store, manifest, *common)


def test_sampling_takes_the_trigger_the_adapters_scale_and_a_changed_pipeline_is_refused(store, tmp_path):
    manifest, settings = write_case("z_image", tmp_path)
    shutil.copytree(tiny_pipeline("z_image"), pipeline := tmp_path / "pipeline")
    settings += [f"model.pretrained={pipeline}", *LORA, "model.trigger=dog", "optimizer.lr=0.05", "unset=sample"]
    run = train(store, manifest, *settings)

    def sample(source, prompt, *inputs):
        out = tmp_path / f"out{len([*tmp_path.glob('out*')])}"
        sizes = (f"width={WIDTH}", f"height={HEIGHT}", "steps=2")
        result = cli_with_workers(
            "sample", *source, "--prompt", prompt, "--out", out, *options("--input", (*sizes, *inputs))
        )
        assert result.code == 0, result.err
        return pixels_of(out / "0.png")

    trained, base = sample([run.id], "a [trigger]"), sample([manifest, *options("--set", settings)], "a dog")
    assert not torch.equal(trained, base) and torch.equal(sample([run.id], "a dog", "lora_scale=0"), base)
    config = pipeline / "scheduler/scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"shift": 2.0}))
    assert "scheduler has changed" in log_of(resume(run, "train.steps=5", expect=Exit.BAD_INPUT))


@pytest.mark.parametrize(
    ("name", "settings", "messages"),
    [
        ("ddpm", ("model.trigger=sks", "data.buckets.base=64"), ("model.trigger: would do nothing", "makes only")),
        ("flux", ("model.augment.windows=2", "model.references=1"), ("makes images", "takes none")),
        ("flux", ("data.buckets.sizes=[[72,32]]",), ("multiples of 16",)),
        ("flux", ("model.pipeline=FluxPipline",), ("no adapter for FluxPipline", "FluxPipeline")),
        ("flux", ("model.pipeline=QwenImagePipeline",), ("takes no FluxTransformer2DModel",)),
        ("qwen_image", ("model.pipeline=QwenImageEditPipeline",), ("it needs a processor",)),
        ("wan", ("model.pipeline=WanImageToVideoPipeline",), ("separate weights for image to video",)),
        ("wan22", ('lora.targets=["transformer_2.*.to_q"]',), ("expert transformer,", "Set it to [0.0, 0.875]")),
        ("wan22", ('train.only=["transformer.proj_out.*"]',), ("expert transformer_2", "Set it to [0.875, 1.0]")),
        ("flux", ("model.pretrained=./data",), ("has no model_index.json",)),
        ("flux", ("sample.negative_prompt=ugly", "sample.frames=5"), ("no unconditional branch", "sample.frames")),
        ("wan", ("model.pixel_frames=7",), ("such as 5 or 9",)),
        ("wan", ("objective.guidance=3.5",), ("objective.guidance: would do nothing",)),
        ("wan_i2v", ('sample.prompts=["a dog"]',), ("--input image=a.png",)),
        ("flux2_klein_edit", ("model.references=1",), ("set model.references = 2",)),
        ("flux2_klein_edit", ("model.references=0",), ("set model.references = 2",)),
        ("qwen_image_edit", ("model.augment.flip=true",), ("would mirror a target",)),
    ],
)
def test_a_setting_that_does_not_suit_the_family_is_named(store, tmp_path, monkeypatch, name, settings, messages):
    monkeypatch.chdir(tmp_path)
    manifest, own = write_case(name, tmp_path)
    log = log_of(train(store, manifest, *own, *settings, expect=Exit.BAD_INPUT))
    assert all(message in log for message in messages) and "Traceback" not in log, log


def test_one_expert_trains_alone_on_its_own_noise_levels(store, tmp_path):
    manifest, settings = write_case("wan22", tmp_path)
    settings += ['lora.targets=["transformer.*.to_q"]', "objective.timesteps=[0.875,1.0]", "unset=sample"]
    run = train(store, manifest, *settings)
    assert min(column(run, "grad_norm")) > 0 and all(key.startswith("model/transformer.") for key in tensors(run))


def test_an_adapter_that_lacks_its_parents_training_is_exported_with_a_warning(store, tmp_path, capfd):
    manifest, settings = write_case("ddpm", tmp_path)
    settings += [*LORA, "train.steps=1", "unset=sample"]

    def child(parent, *more):
        run = train(store, manifest, *settings, f"init.from={parent}", *more)
        result = cli_with_workers("export", run.id, "--format", "peft", "--out", tmp_path / run.id)
        assert result.code == 0
        return run, result.err + capfd.readouterr().err

    first = train(store, manifest, *settings)
    continued, said = child(first.id)
    assert "Warning" not in said + log_of(continued)
    larger, said = child(first.id, "lora.rank=4")
    assert "its adapters are merged" in log_of(larger) and f"on top of the weights of {first.id}, step 1" in said
    assert f"on top of the weights of {first.id}" in child(larger.id, "lora.rank=4")[1]
    with pytest.raises(UserError, match=r"(?s)Name a file in it.*adapter_model\.safetensors"):
        child(tmp_path / continued.id)
    from_file, said = child(tmp_path / continued.id / "adapter_model.safetensors", "lora.rank=4")
    assert "Warning" not in said + log_of(from_file)


def test_count_gives_a_prompt_several_samples(tmp_path):
    manifest, _ = write_case("ddpm", tmp_path)
    assert cli_with_workers("sample", manifest, "--prompt", "", "--count", 2, "--out", tmp_path / "out").code == 0
    assert not torch.equal(pixels_of(tmp_path / "out/0.png"), pixels_of(tmp_path / "out/1.png"))


@pytest.mark.parametrize(("folder", "suffix"), [("data/masks", ".png"), ("data", "_mask.png")])
def test_masks_inside_the_data_folder_are_not_rows(tmp_path, folder, suffix):
    manifest, settings = write_case("ddpm", tmp_path, data=False)
    (tmp_path / folder).mkdir(exist_ok=True)
    for number in range(2):
        photo(number, 32, 32).save(tmp_path / f"data/{number}.png")
        photo(9, 32, 32).save(tmp_path / folder / f"{number}{suffix}")
    settings += [f"data.beside.mask={{of='file_name', folder='{tmp_path / folder}', suffix='{suffix}'}}"]
    result = cli_with_workers("check", manifest, "--data", *options("--set", settings))
    assert result.code == 0 and "2 rows for training" in result.out, result


def test_a_heic_photograph_is_not_taken_for_a_video(tmp_path):
    manifest, _ = write_case("ddpm", tmp_path, data=False)
    photo(0, 32, 32).save(tmp_path / "data/a.jpg")
    (tmp_path / "data/b.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    result = cli_with_workers("check", manifest, "--data")
    assert result.code == 2 and "Convert it to JPEG" in result.err, result


def test_validation_needs_no_pipeline_and_refuses_sequence_parallelism(tmp_path):
    manifest, _ = write_case("flux", tmp_path)
    gated = ("check", manifest, "--set", "model.pretrained=nobody/nothing")
    assert "denoising" in cli(*gated).out
    result = cli(
        *gated, "--set", "parallel={processes_per_node=2, sequence=2}", "--set", "objective.timesteps=[0.5,0.2]"
    )
    assert result.code == 2 and "do not split their tokens" in result.err and "a lower and a higher level" in result.err


def test_the_docs_adapter_for_stable_diffusion_1_trains_by_entry_point(store, tmp_path, monkeypatch):
    import diffusers
    from pipelines import load_pipeline

    xl, docs = load_pipeline("sdxl"), (ROOT / "docs/diffusers.md").read_text()
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["CrossAttnUpBlock2D"] * 2}
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8), norm_num_groups=4, cross_attention_dim=xl.text_encoder.config.hidden_size, **blocks
    )
    parts = (xl.vae, xl.text_encoder, xl.tokenizer, unet, xl.scheduler, None, None)
    diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(tmp_path / "sd1")
    (tmp_path / "sd1_family.py").write_text(textwrap.dedent(docs.partition("```python\n")[2].partition("```")[0]))
    (info := tmp_path / "sd1_family-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sd1_family\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[runner.family]\nStableDiffusionPipeline = sd1_family:StableDiffusion1\n")
    monkeypatch.syspath_prepend(tmp_path)
    manifest, settings = write_case("sdxl", tmp_path)
    run = train(store, manifest, *settings, *LORA, f"model.pretrained={tmp_path / 'sd1'}")
    assert pixels_of(run.samples / "step-00000004/0.png").shape == (3, HEIGHT, WIDTH)
    result = cli_with_workers("check", manifest, "--model", "--set", f"model.pretrained={tmp_path / 'sd1'}")
    assert result.code == 0 and "activations" in result.out, result
