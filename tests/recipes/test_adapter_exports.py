"""Exports for diffusers, ComfyUI, kohya's tools and peft, each checked with its reader and read back by runner."""

import logging

import diffusers
import peft
import pytest
import torch
from adapter_files import Adapted, saved
from comfyui import loaded, patched
from diffusers_runs import CASES, FRAMES, HEIGHT, WIDTH, photo, small_references, write_case
from helpers import cli, train
from pipelines import load_pipeline
from safetensors.torch import load_file

from runner.errors import UserError
from runner.hub.adapter_writing import DIFFUSERS_FILE
from runner.plugin import ExporterSpec
from runner.recipes.diffusers.convert import KOHYA_FILE
from runner.recipes.diffusers.model import denoisers_of

FAMILIES = ("flux", "flux2_klein", "qwen_image", "z_image", "krea2", "wan", "sd3", "sdxl")
DORA, LOKR = "lora.method=dora", "lora.method=lokr"


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    made = {}

    def get(name, *settings):
        if (name, settings) not in made:
            made[name, settings] = Adapted(name, tmp_path_factory.mktemp(name), *settings)
        return made[name, settings]

    return get


def generate(pipeline, name):
    arguments = {"prompt": "a dog", "width": WIDTH, "height": HEIGHT, "num_inference_steps": 2, **CASES[name].unguided}
    arguments |= {"num_frames": FRAMES} if name.startswith("wan") else {}
    arguments |= {"image": photo(0, WIDTH, HEIGHT)} if "i2v" in name or "edit" in name else {}
    with small_references():
        return pipeline(**arguments, generator=torch.Generator().manual_seed(0), output_type="latent")[0].float()


def assert_pipeline_reproduces(run, name, load, caplog, atol=1e-4):
    """Check that the pipeline, after `load`, generates what it does around the network that trained."""
    pipeline = load_pipeline(CASES[name].pipeline)
    before = generate(pipeline, name)
    diffusers.utils.logging.enable_propagation()
    caplog.clear()
    load(pipeline)
    assert not [r.message for r in caplog.records if r.levelno >= logging.WARNING and "CLIPText" not in r.message]
    after = generate(pipeline, name)
    pipeline.register_modules(**denoisers_of(run.network, run.model.layout()))
    assert (after - before).abs().max() > 30 * atol
    torch.testing.assert_close(after, generate(pipeline, name), atol=atol, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(full(name, ()) for name in FAMILIES),
        full("sdxl", (DORA,)),
        full("z_image", (LOKR,)),
        *(exhaustive(name, ()) for name in ("qwen_image_edit", "qwen_image_edit_plus", "wan_i2v", "wan22_5b")),
        *(exhaustive(name, (DORA,)) for name in FAMILIES if name != "sdxl"),
        exhaustive("flux2_klein", (LOKR,)),
        exhaustive("flux2_klein", (LOKR, "lora.factor=4")),
        exhaustive("wan_i2v", ('lora.targets=["*.to_k", "*.to_v"]',)),
    ],
)
def test_the_pipeline_loads_the_diffusers_export(adapted, caplog, name, settings):
    out = (run := adapted(name, *settings)).export("diffusers")
    assert_pipeline_reproduces(run, name, lambda pipeline: pipeline.load_lora_weights(str(out)), caplog)
    run.assert_round_trip(out / DIFFUSERS_FILE)


@pytest.mark.parametrize("name", [full("wan22"), exhaustive("wan22_i2v")])
def test_each_of_two_experts_has_its_own_file(adapted, caplog, name):
    out = (run := adapted(name)).export("diffusers")

    def load(pipeline):
        pipeline.load_lora_weights(str(out / "transformer"))
        pipeline.load_lora_weights(str(out / "transformer_2"), adapter_name="low", load_into_transformer_2=True)

    assert_pipeline_reproduces(run, name, load, caplog)
    run.assert_round_trip(*out.glob(f"*/{DIFFUSERS_FILE}"))
    run.assert_round_trip(run.export("peft") / "adapter_model.safetensors")
    run.export("comfyui", "lora.safetensors"), run.export("comfyui", "base.safetensors", whole=run.base)
    run.export("comfyui", "merged.safetensors", whole=run.merged)
    for level in ("high", "low"):
        base, lora, merged = (
            load_file(run.folder / f"{n}_{level}_noise.safetensors") for n in ("base", "lora", "merged")
        )
        torch.testing.assert_close(patched("wan", base, lora), merged)
    high = load_file(run.folder / "base_high_noise.safetensors")
    assert torch.equal(high["head.head.weight"], run.base["transformer.proj_out.weight"])
    run.assert_round_trip(*run.folder.glob("lora_*_noise.safetensors"))


def test_peft_loads_the_diffusers_export_of_a_unet_without_a_loader(adapted):
    run = adapted("ddpm")
    file, unet = run.export("diffusers") / DIFFUSERS_FILE, load_pipeline("ddpm").unet
    layers = [key.removesuffix(".lora_A.weight") for key in load_file(file) if ".lora_A." in key]
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=2, target_modules=layers), unet)
    assert not peft.set_peft_model_state_dict(unet, load_file(file)).unexpected_keys
    x = torch.randn(1, 3, 16, 16)
    assert (run.network(x, 5).sample - run.plain(x, 5).sample).abs().max() > 0.01
    torch.testing.assert_close(unet(x, 5).sample, run.network(x, 5).sample, atol=1e-5, rtol=0)
    run.assert_round_trip(file)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ddpm", ()),
        full("ddpm", (DORA,)),
        full("ddpm", (LOKR, "lora.convolutions=true", "lora.factor=2")),
        full("pyramid", ()),
        full("wan22", ()),
        exhaustive("hunyuan", (LOKR,)),
        exhaustive("hunyuan", (DORA,)),
    ],
)
def test_peft_loads_its_folder(adapted, name, settings):
    out = (run := adapted(name, *settings)).export("peft")
    network = run.model.build()
    network.load_state_dict(run.base)
    merged = peft.PeftModel.from_pretrained(network, out).merge_and_unload().state_dict()
    assert max((run.merged[key] - run.base[key]).abs().max() for key in merged) > 1e-3
    torch.testing.assert_close(dict(merged), run.merged, atol=1e-6, rtol=0)
    run.assert_round_trip((out / "adapter_model.safetensors").rename(run.folder / "moved.safetensors"))


@pytest.mark.parametrize("name", ["sd3", "wan22", "ddpm", *(exhaustive(name) for name in FAMILIES if name != "sd3")])
def test_from_pretrained_loads_a_full_fine_tune(adapted, name):
    run = adapted(name)
    out, layout = run.export("diffusers", "whole", whole=run.merged), run.model.layout()
    for component in layout.denoisers:
        state = layout.component_class(component).from_pretrained(out, subfolder=component).state_dict()
        prefix = f"{component}." if name == "wan22" else ""
        torch.testing.assert_close(dict(state), {key: run.merged[prefix + key] for key in state}, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, ()) for name in (*FAMILIES, "wan_i2v", "hunyuan")),
        ("hunyuan", ("lora.share_fused=false",)),
        ("flux", (LOKR,)),
        exhaustive("sdxl", (LOKR, "lora.convolutions=true")),
        exhaustive("hunyuan", (LOKR, 'lora.targets=["*.ff.*"]')),
    ],
)
def test_comfyui_maps_every_name_and_computes_the_merged_weights(adapted, name, settings):
    """The whole networks that this compares with are checked with diffusers' converters in test_single_file.py."""
    run, family = adapted(name, *settings), name.removesuffix("_i2v")
    base, merged = (load_file(run.export("comfyui", n, whole=getattr(run, n))) for n in ("base", "merged"))
    file = run.export("comfyui")
    torch.testing.assert_close(patched(family, base, load_file(file)), loaded(family, merged), atol=1e-6, rtol=0)
    run.assert_round_trip(file)


def test_comfyui_would_not_map_hunyuans_other_exports(adapted):
    run = adapted("hunyuan", "lora.targets=[]")
    base = load_file(run.export("comfyui", "base", whole=run.base))
    for layout in ("diffusers", "kohya"):
        with pytest.raises(AssertionError, match="does not map"):
            patched("hunyuan", base, load_file(next(run.export(layout).iterdir())))


@pytest.mark.parametrize("shared", ["true", "false"])
def test_hunyuan_fuses_a_layer_of_which_only_some_parts_have_adapters(adapted, shared):
    run = adapted("hunyuan", 'lora.targets=["*_blocks.0.attn.to_[qv]"]', f"lora.share_fused={shared}")
    base, merged = (load_file(run.export("comfyui", n, whole=getattr(run, n))) for n in ("base", "merged"))
    file = run.export("comfyui")
    torch.testing.assert_close(patched("hunyuan", base, load_file(file)), loaded("hunyuan", merged))
    torch.testing.assert_close(run.merged_with(run.imported(file)), run.merged)


@pytest.mark.parametrize(("name", "settings"), [("sdxl", (DORA,)), ("pyramid", ())])
def test_comfyui_gets_the_merged_network_where_it_cannot_apply_the_adapter(adapted, name, settings):
    run = adapted(name, *settings)
    if name == "pyramid":
        expected = load_file(next(run.export("original").rglob("*.safetensors")))
    else:
        expected = load_file(run.export("comfyui", "merged", whole=run.merged))
    torch.testing.assert_close(load_file(run.export("comfyui")), expected, atol=0, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("name", ["flux", "flux2_klein", "qwen_image", "wan", "sd3", "sdxl"])
def test_the_kohya_file_holds_the_weight_changes(adapted, name):
    run = adapted(name)
    base, merged = (load_file(run.export("comfyui", n, whole=getattr(run, n))) for n in ("base", "merged"))
    tensors = load_file(file := run.export("kohya") / KOHYA_FILE)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    tensors = {key: tensor.float() for key, tensor in tensors.items()}
    torch.testing.assert_close(patched(name, base, tensors), loaded(name, merged), atol=1e-3, rtol=0)
    run.assert_round_trip(file, atol=1e-3)


@pytest.mark.parametrize("name", [full("sdxl"), *map(exhaustive, ("wan", "qwen_image", "flux2_klein"))])
def test_diffusers_reads_the_kohya_file_as_runner_does(adapted, caplog, name):
    run = adapted(name, "lora.targets=[]")
    file = run.export("kohya") / KOHYA_FILE
    assert_pipeline_reproduces(run, name, lambda pipeline: pipeline.load_lora_weights(str(file)), caplog, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "settings", "layout", "message"),
    [
        ("flux", (LOKR,), "diffusers", "cannot load LoKr.*--format peft"),
        ("hunyuan", (LOKR,), "diffusers", "cannot load LoKr.*--format peft"),
        ("hunyuan", (LOKR,), "comfyui", "cannot be fused. Use --format original"),
        ("hunyuan", (LOKR,), "kohya", "Use --format original"),
        ("sdxl", (DORA,), "kohya", "only a plain LoRA.*--format comfyui"),
        ("z_image", (), "kohya", "no kohya form. Use --format comfyui"),
        ("ddpm", (), "comfyui", "no comfyui form. Use --format diffusers or peft"),
    ],
)
def test_a_format_that_cannot_hold_the_adapter_names_one_that_can(adapted, name, settings, layout, message):
    run = adapted(name, *settings)
    with pytest.raises(UserError, match=message):
        run.export(layout, "refused")
    assert not (run.folder / "refused").exists()
    assert run.export(message.rpartition(" ")[2], "remedy").exists()


def test_adapters_beside_train_only_are_merged_or_refused(adapted):
    run = adapted("flux", 'train.only=["proj_out.bias"]')
    assert load_file(next(run.export("diffusers").rglob("*.safetensors"))).keys() == run.base.keys()
    assert "img_in.weight" in load_file(run.export("comfyui"))
    for layout, message in (("kohya", "Use --format comfyui"), ("peft", "train.only. Use --format safetensors")):
        with pytest.raises(UserError, match=message):
            run.export(layout)
    with pytest.raises(UserError, match="has no \\[lora\\] table"):
        ExporterSpec.of("peft").require_fit(run.manifest.model_copy(update={"lora": None}))


def test_a_file_and_a_folder_are_not_confused(adapted):
    run = adapted("flux")
    with pytest.raises(UserError, match="is one file, but"):
        run.export("comfyui", "data")
    with pytest.raises(UserError, match="is a folder, but"):
        run.export("peft", "run.toml")


@pytest.mark.exhaustive
def test_the_command_names_both_experts_files_and_a_run_starts_from_one(store, tmp_path):
    manifest, settings = write_case("wan22", tmp_path)
    run = train(store, manifest, *settings, "lora.rank=2", "train.steps=2")
    saved({"mine": torch.ones(1)}, high := tmp_path / "style_high_noise.safetensors")
    result = cli("export", run.id, "--format", "comfyui", "--out", tmp_path / "style.safetensors", "--dtype", "bf16")
    assert "to the files above" in result.out
    assert sorted(file.name for file in tmp_path.glob("style*")) == [
        "style_high_noise.safetensors",
        "style_high_noise.safetensors.bak",
        "style_low_noise.safetensors",
    ]
    assert {tensor.dtype for tensor in load_file(high).values()} == {torch.bfloat16}
    continued = train(store, manifest, *settings, f"init.from={high}", "train.steps=1", "optimizer.lr=0")
    cli("export", continued.id, "--format", "comfyui", "--out", tmp_path / "next.safetensors", "--dtype", "bf16")
    assert [file.name for file in tmp_path.glob("next*")] == ["next_high_noise.safetensors"]
    assert any(tensor.any() for key, tensor in load_file(high).items() if ".lora_B." in key)
    torch.testing.assert_close(load_file(tmp_path / "next_high_noise.safetensors"), load_file(high), atol=0, rtol=0)
