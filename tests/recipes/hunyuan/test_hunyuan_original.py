"""Import and export of the original HunyuanVideo checkpoint, and running the VAE as the original code does."""

import argparse

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_hunyuan_video_transformer_to_diffusers
from helpers import HUNYUAN_BASE, ROOT, SHORT, cli_with_workers, options, tensors, train
from recorded import checkpoint_in_layout
from safetensors.torch import load_file

from runner.checkpoint.init_weights import of_network
from runner.diffusion.encoders.config import VaeSpec
from runner.errors import Exit
from runner.hub.revisions import PinnedRevisions
from runner.manifest.resolve import resolve
from runner.manifest.runspec import RunSpec
from runner.recipes.hunyuan.convert import FILE

SIZES = ("heads=2", "head_size=24", "blocks=2", "single_blocks=2", "refiner_blocks=2", "rotary=[8,8,8]")
SETTINGS = (*SHORT, "data.take=0.05", "data.held_out=0.0", "train.steps=1", *(f"model.{size}" for size in SIZES))
SETTINGS += ("model.text.width=32", "model.text.pooled_width=32")


@pytest.fixture
def original(tmp_path):
    weights = checkpoint_in_layout("hunyuan")
    torch.save({"module": weights, "config": argparse.Namespace(lr=1e-4), "global_steps": 7}, tmp_path / FILE)
    return weights


def as_diffusers_converts(weights):
    """Convert with diffusers, which splits linear1 at the published width, so each part is padded to it and back."""
    width, padded = len(weights["img_in.proj.bias"]), dict(weights)
    for key in (key for key in weights if ".linear1." in key):
        *qkv, mlp = weights[key].split([width] * 3 + [4 * width])
        padded[key] = torch.cat([*(part.repeat_interleave(3072 // width, 0) for part in qkv), mlp])
    converted = convert_hunyuan_video_transformer_to_diffusers(padded)
    return {key: values[:: 3072 // width] if len(values) == 3072 else values for key, values in converted.items()}


def exported(run, out, *arguments):
    assert cli_with_workers("export", run.id, "--format", "original", "--out", out, *arguments).code == 0
    return torch.load(out / FILE)["module"]


def test_the_original_checkpoint_imports_as_diffusers_converts_it_and_exports_unchanged(store, original, tmp_path):
    run = train(store, HUNYUAN_BASE, *SETTINGS, f"init.from={tmp_path / FILE}", "optimizer.lr=0")
    torch.testing.assert_close(of_network("model", tensors(run)), as_diffusers_converts(original), atol=0, rtol=0)
    torch.testing.assert_close(exported(run, tmp_path / "out"), original, atol=0, rtol=0)
    wrong = (f"init.from={tmp_path / FILE}", "model.heads=4", "model.single_blocks=1")
    assert (
        "in the weights and" in train(store, HUNYUAN_BASE, *SETTINGS, *wrong, expect=Exit.BAD_INPUT).status()["message"]
    )


def test_the_original_checkpoint_serves_as_a_frozen_base_and_exports_with_the_lora_merged(store, original, tmp_path):
    base = (f"model.pretrained={tmp_path}", f"model.file={FILE}")
    run = train(store, HUNYUAN_BASE, *SETTINGS, *base, "lora.rank=2", "optimizer.lr=0.01")
    assert not run.checkpoints.frozen.folder.exists()
    back = exported(run, tmp_path / "out", "--weights", "live")
    assert cli_with_workers("export", run.id, "--weights", "live", "--out", tmp_path / "merged").code == 0
    torch.testing.assert_close(as_diffusers_converts(back), load_file(tmp_path / "merged"), atol=0, rtol=0)
    assert not torch.equal(back["single_blocks.1.linear1.weight"], original["single_blocks.1.linear1.weight"])

    def sampled(source, *arguments):
        image = f"image={ROOT}/runner/demo/video/red_square.png"
        result = cli_with_workers(
            "sample", source, "--prompt", "a", "--input", image, "--out", tmp_path / "s", *arguments
        )
        assert result.code == 0, result.err
        return (tmp_path / "s/0.mp4").read_bytes()

    without_run = sampled(HUNYUAN_BASE, *options("--set", (*SETTINGS, f"model.pretrained={tmp_path / FILE}")))
    scaled = [sampled(run.id, "--input", f"lora_scale={scale}") for scale in (0, 1, 30)]
    assert scaled[0] == without_run and len(set(scaled)) == 3


@pytest.fixture
def vae(tmp_path):
    torch.manual_seed(0)
    sizes = {"block_out_channels": (4, 4, 4, 4), "layers_per_block": 1, "norm_num_groups": 2, "latent_channels": 4}
    (model := diffusers.AutoencoderKLHunyuanVideo(**sizes).eval()).save_pretrained(tmp_path / "vae")
    return model.requires_grad_(False)


def build_vae(folder, **settings):
    return VaeSpec.of("hunyuan", pretrained=str(folder), channels=4, **settings).build(
        PinnedRevisions({}), torch.device("cpu")
    )


@pytest.mark.parametrize("tiled", [True, False])
def test_33_frames_are_encoded_and_decoded_in_a_single_pass(vae, tmp_path, tiled):
    pixels, ours = torch.rand(3, 33, 16, 16) * 2 - 1, build_vae(tmp_path, tiled=tiled)
    mean = vae.quant_conv(vae.encoder(pixels[None]))[0, :4]
    torch.testing.assert_close(ours.encode(pixels).mean, mean, atol=1e-6, rtol=0)
    torch.testing.assert_close(ours.decode(mean), vae.decoder(vae.post_quant_conv(mean[None]))[0], atol=1e-6, rtol=0)


def test_a_long_clip_is_decoded_in_tiles_of_64_frames_at_a_stride_of_48(vae, tmp_path):
    latents = torch.randn(4, 21, 1, 1)
    first, second = (vae.decoder(vae.post_quant_conv(latents[None, :, n : n + 17]))[0] for n in (0, 12))
    decoded = build_vae(tmp_path).decode(latents)
    torch.testing.assert_close(decoded[:, :49], first[:, :49])
    torch.testing.assert_close(decoded[:, 65:], second[:, 17:])


def test_a_run_stored_without_the_chunked_key_stays_chunked_and_keeps_its_cache_key(vae, tmp_path):
    stored = resolve(
        HUNYUAN_BASE,
        [f'model.vae={{type="hunyuan", pretrained="{tmp_path}", channels=4}}', "data.buckets.sizes=[[32,32]]"],
    ).dump()
    del stored["manifest"]["model"]["vae"]["chunked"]
    old, new = (
        RunSpec.load(stored).manifest.model.vae.build(PinnedRevisions({}), torch.device("cpu")),
        build_vae(tmp_path),
    )
    pixels = torch.rand(3, 33, 16, 16)
    torch.testing.assert_close(old.encode(pixels).mean, vae.encode(pixels[None]).latent_dist.mean[0])
    assert (old.encode(pixels).mean - new.encode(pixels).mean).abs().max() > 0.01
    assert old.identity == [1, "hunyuan", "fp32", old.identity[3], True, None] != new.identity
