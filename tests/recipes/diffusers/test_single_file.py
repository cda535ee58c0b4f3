"""`model.single_file`, and the whole denoisers that `--format comfyui` writes in the same layout."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from adapter_files import Adapted, saved, tensors_of
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers_runs import manifest_for
from pipelines import tiny_pipeline
from safetensors.torch import load_file

from runner.errors import UserError
from runner.hub.adapter_writing import FusedWeights
from runner.hub.revisions import PinnedRevisions
from runner.hub.weights import InMemoryWeights
from runner.recipes.diffusers.original_names import original_of
from runner.recipes.diffusers.single_file import read_single_file
from runner.recipes.hunyuan.adapter_names import ORIGINAL

PREFIX = "model.diffusion_model."


def original_file(run, name="original.safetensors"):
    return run.export("comfyui", name, whole=run.merged)


@pytest.fixture(scope="module")
def sd3(tmp_path_factory):
    run = Adapted("sd3", tmp_path_factory.mktemp("sd3"))
    run.tensors = load_file(original_file(run))
    return run


@pytest.mark.full
@pytest.mark.parametrize("name", ["flux2_klein", "qwen_image", "z_image", "krea2", "wan_i2v", "sd3", "sdxl"])
def test_a_file_loads_as_from_single_file_loads_it(tmp_path, name):
    run = Adapted(name, tmp_path)
    file, (component,) = original_file(run), run.model.layout().denoisers
    theirs = type(run.plain).from_single_file(
        str(file), config=run.model.pretrained, subfolder=component, local_files_only=True
    )
    torch.testing.assert_close(dict(theirs.state_dict()), run.merged, atol=0, rtol=0)
    model = manifest_for(name, tmp_path, f"model.single_file={file}").model
    torch.testing.assert_close(tensors_of(model.pretrained_weights(PinnedRevisions({}))), run.merged, atol=0, rtol=0)


SDXL_BLOCKS = {
    "block_out_channels": (32, 64, 128),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("FluxTransformer2DModel", {"num_layers": 2, "num_single_layers": 2, "guidance_embeds": True}),
        ("HunyuanVideoTransformer3DModel", {"num_layers": 2, "num_single_layers": 2}),
        ("UNet2DConditionModel", SDXL_BLOCKS),
        ("UNet2DConditionModel", {}),
    ],
)
def test_diffusers_converts_every_row_back_at_the_published_sizes(kind, config):
    """Two of these converters assume the published width. Each row is one number here, so that it fits in memory."""
    with torch.device("meta"):
        network = getattr(diffusers, kind)(**config)
    rows = {key: torch.randn(len(t), *[1] * (t.ndim - 1)) for key, t in network.state_dict().items()}
    naming = original_of(network) or ORIGINAL
    file = tensors_of(FusedWeights(InMemoryWeights(rows), naming, getattr(naming, "prefix", "")))
    converted = SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"](checkpoint=file, config=network.config)
    torch.testing.assert_close(converted, rows, atol=0, rtol=0)


def test_each_expert_has_its_own_file(tmp_path):
    original_file(run := Adapted("wan22", tmp_path))
    files = (
        f"model.single_file{n}={tmp_path}/original_{x}_noise.safetensors" for n, x in (("", "high"), ("_2", "low"))
    )
    weights = manifest_for("wan22", tmp_path, *files).model.pretrained_weights(PinnedRevisions({}))
    torch.testing.assert_close(tensors_of(weights), run.merged, atol=0, rtol=0)
    missing = manifest_for("wan22", tmp_path, f"model.single_file_2={tmp_path}/missing.safetensors")
    with pytest.raises(UserError, match=r"model\.single_file_2: .* does not exist"):
        missing.model.pretrained_weights(PinnedRevisions({}))


@pytest.mark.parametrize("variant", ["all in one", "no prefix", "diffusers' names", "pickled", "mixed dtypes"])
def test_the_usual_variants_load(sd3, tmp_path, variant):
    tensors, expected, file = sd3.tensors, sd3.merged, tmp_path / "model.safetensors"
    if variant == "all in one":
        tensors = tensors | {
            "first_stage_model.conv.weight": torch.ones(2),
            "text_encoders.t5.scaled_fp8": torch.ones(2),
        }
    elif variant == "no prefix":
        tensors = {key.removeprefix(PREFIX): t for key, t in tensors.items()} | {"__marker__": torch.ones(0)}
    elif variant == "diffusers' names":
        tensors = expected
    elif variant == "mixed dtypes":
        tensors, expected = (
            {key: t.to(torch.float8_e4m3fn) if t.ndim == 2 else t for key, t in state.items()}
            for state in (tensors, expected)
        )
    if variant == "pickled":
        torch.save({"state_dict": tensors, "global_step": 7}, file := tmp_path / "model.ckpt")
    else:
        saved(tensors, file)
    found = tensors_of(read_single_file(file, "transformer", sd3.model))
    torch.testing.assert_close(found, {key: tensor.float() for key, tensor in expected.items()}, atol=0, rtol=0)


QKV = f"{PREFIX}joint_blocks.0.x_block.attn.qkv"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{QKV}.scale_weight": torch.ones(())}, "already quantized.*precision.frozen"),
        ({f"{QKV}.weight_scale": torch.ones(())}, "already quantized"),
        ({f"{QKV}.weight": torch.ones(9, 1, dtype=torch.uint8)}, "already quantized"),
        ({f"{QKV}.lora_A.weight": torch.ones(2, 32)}, "holds an adapter.*init.from"),
        ({f"{QKV}.weight": torch.ones(96, 8)}, r"to_q.weight is \[32, 8\] in the weights"),
        ({f"{QKV}.weight": None}, "is not the transformer of .* it lacks 'joint_blocks.0.x_block.attn.qkv.weight'"),
        ({"v_pred": torch.ones(0)}, "marked as a v-prediction model"),
        ({f"{PREFIX}control.weight": torch.ones(2)}, "control.weight is not in the model"),
    ],
)
def test_a_file_that_would_load_wrongly_is_refused(sd3, tmp_path, change, message):
    file = saved({key: t for key, t in (sd3.tensors | change).items() if t is not None}, tmp_path / "a.safetensors")
    with pytest.raises(UserError, match=message):
        read_single_file(file, "transformer", sd3.model)


@pytest.mark.parametrize("name", ["flux", "flux2_klein", "qwen_image", "z_image", "krea2", "wan", "sdxl", "ddpm"])
def test_another_familys_file_is_refused(sd3, tmp_path, name):
    model = manifest_for(name, tmp_path).model
    with pytest.raises(UserError, match=r"is not the (transformer|unet) of|converts no other layout"):
        read_single_file(sd3.folder / "original.safetensors", model.layout().denoisers[0], model)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.gguf", "is a GGUF file"), ("a.safetensors", "not a valid safetensors"), ("a.pt", "corrupt")],
)
def test_a_file_of_another_format_is_refused(sd3, tmp_path, name, message):
    (file := tmp_path / name).write_bytes(b"GGUF\3\0\0\0" if "gguf" in name else b"<html>Not found</html>")
    with pytest.raises(UserError, match=message):
        read_single_file(file, "transformer", sd3.model)


def anonymous_bytes():
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) * 1024


@pytest.mark.exhaustive
def test_flux_at_its_published_width_loads_without_a_copy_in_memory(tmp_path):
    shutil.copytree(tiny_pipeline("flux"), tmp_path / "flux")
    config = json.loads((file := tmp_path / "flux/transformer/config.json").read_text())
    sizes = {"num_attention_heads": 24, "attention_head_dim": 128, "axes_dims_rope": [16, 56, 56]}
    file.write_text(json.dumps(config | sizes | {"num_layers": 1, "num_single_layers": 1}))
    model = manifest_for("flux", tmp_path, f"model.pretrained={tmp_path}/flux").model
    network = model.build_on_meta()
    state = {key: torch.randn(t.shape, dtype=torch.bfloat16) for key, t in network.state_dict().items()}
    fused = FusedWeights(InMemoryWeights(state), original_of(network))
    fused.meta_tensors = {key: meta.bfloat16() for key, meta in fused.meta_tensors.items()}
    file = saved(tensors_of(fused), tmp_path / "flux.safetensors")
    before = anonymous_bytes()
    weights = read_single_file(file, "transformer", model)
    print(f"{file.stat().st_size / 1e6:.0f} MB in the file, {(anonymous_bytes() - before) / 1e6:.0f} MB in memory")
    assert anonymous_bytes() - before < file.stat().st_size / 10
    weights.meta_tensors = {key: meta.bfloat16() for key, meta in weights.meta_tensors.items()}
    assert all(torch.equal(tensor, state[key]) for key, tensor in tensors_of(weights).items())
