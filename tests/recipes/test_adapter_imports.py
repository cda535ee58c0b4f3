"""`import_adapter` on files as other trainers write them. The names here are written out from those trainers' files."""

import copy
import json

import diffusers
import peft
import pytest
import torch
from adapter_files import Adapted, saved, tensors_of

from runner.errors import UserError
from runner.hub.adapter_reading import read_adapter_for
from runner.hub.weights import InMemoryWeights

KOHYA, PEFT = (".lora_down.weight", ".lora_up.weight"), (".lora_A.weight", ".lora_B.weight")
QKV = [f"transformer_blocks.0.attn.to_{part}" for part in "qkv"]
SINGLE = [f"single_transformer_blocks.0.{part}" for part in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")]
SDXL_BLOCK = "down_blocks.1.attentions.0.transformer_blocks.1"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    made = {}
    return lambda name: made.get(name) or made.setdefault(name, Adapted(name, tmp_path_factory.mktemp(name)))


def factors(run, stem, layers, suffixes=KOHYA, rank=3):
    """Return random factors for a layer that fuses `layers`, and B · A."""
    weight = torch.cat([run.base[f"{layer}.weight"] for layer in layers])
    down, up = torch.randn(rank, *weight.shape[1:]), torch.randn(len(weight), rank, *[1] * (weight.ndim - 2))
    return {stem + suffixes[0]: down, stem + suffixes[1]: up}, torch.tensordot(up.flatten(1), down, 1)


def assert_changes(run, adapters, layers, change):
    merged = run.merged_with(adapters)
    assert {key for key in merged if not torch.equal(merged[key], run.base[key])} == {f"{n}.weight" for n in layers}
    assert merged.keys() == run.base.keys()
    torch.testing.assert_close(torch.cat([merged[f"{n}.weight"] - run.base[f"{n}.weight"] for n in layers]), change)


def imported(run, tensors):
    return run.model.import_adapter(InMemoryWeights(tensors))


@pytest.mark.parametrize(
    ("name", "stem", "suffixes", "layers"),
    [
        ("hunyuan", "lora_unet_double_blocks_0_img_attn_qkv", KOHYA, QKV),
        ("hunyuan", "diffusion_model.double_blocks.0.img_attn_qkv", PEFT, QKV),
        ("hunyuan", "transformer.single_blocks.0.linear1", PEFT, SINGLE),
        ("hunyuan", "Hunyuan_video_I2V_lora_single_blocks_0_linear1", KOHYA, SINGLE),
        (
            "hunyuan",
            "diffusion_model.double_blocks.0.txt_mod.lin",
            KOHYA,
            ["transformer_blocks.0.norm1_context.linear"],
        ),
        ("hunyuan", "lora_unet_img_in_proj", KOHYA, ["x_embedder.proj"]),
        ("pyramid", "base_model.model.dit.transformer_blocks.0.attn.to_k", PEFT, QKV[1:2]),
        ("flux", "lora_unet_single_blocks_0_linear1", KOHYA, SINGLE),
        ("flux", "lora_transformer_transformer_blocks_0_attn_to_v", KOHYA, QKV[2:]),
        ("flux", "transformer_blocks.0.attn.to_q", (".lora_A.default.weight", ".lora_B.default.weight"), QKV[:1]),
        ("flux2_klein", "lora_unet_double_blocks_0_img_attn_qkv", KOHYA, QKV),
        ("qwen_image", "lora_unet_transformer_blocks_0_img_mod_1", KOHYA, ["transformer_blocks.0.img_mod.1"]),
        ("z_image", "lora_unet_layers_0_attention_to_out_0", KOHYA, ["layers.0.attention.to_out.0"]),
        ("z_image", "diffusion_model.layers.0.attention.qkv", PEFT, [f"layers.0.attention.to_{p}" for p in "qkv"]),
        ("krea2", "base_model.model.blocks.0.attn.wk", PEFT, QKV[1:2]),
        ("wan", "lora_unet_blocks_0_cross_attn_o", KOHYA, ["blocks.0.attn2.to_out.0"]),
        ("wan", "diffusion_model.blocks.0.ffn.0", PEFT, ["blocks.0.ffn.net.0.proj"]),
        ("sd3", "lora_unet_joint_blocks_0_x_block_attn_qkv", KOHYA, QKV),
        ("sdxl", "lora_unet_input_blocks_3_1_transformer_blocks_1_attn2_to_k", KOHYA, [f"{SDXL_BLOCK}.attn2.to_k"]),
        ("sdxl", "lora_unet_output_blocks_1_2_conv", KOHYA, ["up_blocks.0.upsamplers.0.conv"]),
        ("sdxl", "lora_unet_mid_block_resnets_1_conv2", KOHYA, ["mid_block.resnets.1.conv2"]),
        (
            "sdxl",
            f"unet.{SDXL_BLOCK}.attn1.to_q",
            (".lora.down.weight", ".lora.up.weight"),
            [f"{SDXL_BLOCK}.attn1.to_q"],
        ),
        (
            "sdxl",
            f"unet.{SDXL_BLOCK}.attn1.processor.to_out",
            ("_lora.down.weight", "_lora.up.weight"),
            [f"{SDXL_BLOCK}.attn1.to_out.0"],
        ),
        ("ddpm", "lora_unet_conv_in", KOHYA, ["conv_in"]),
    ],
)
def test_a_trainers_name_reaches_its_layers_with_its_scale(runs, name, stem, suffixes, layers):
    tensors, change = factors(run := runs(name), stem, layers, suffixes)
    if suffixes == KOHYA:
        tensors, change = tensors | {f"{stem}.alpha": torch.tensor(1.5)}, change / 2
    assert_changes(run, imported(run, tensors), layers, change)


def test_the_final_adalns_shift_and_scale_are_swapped(runs):
    tensors, change = factors(run := runs("flux"), "lora_unet_final_layer_adaLN_modulation_1", ["norm_out.linear"])
    shift, scale = change.chunk(2)
    assert_changes(run, imported(run, tensors), ["norm_out.linear"], torch.cat([scale, shift]))


def test_a_network_without_a_table_reads_its_own_names_in_both_forms():
    def build():
        return torch.nn.ModuleDict({"my_block": torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 4))})

    tensors = {
        "lora_unet_my_block_0.lora_down.weight": torch.ones(1, 4),
        "lora_unet_my_block_0.lora_up.weight": torch.ones(6, 1),
    }
    tensors |= {"base_model.model.my_block.1.lora_A.weight": torch.ones(2, 6)}
    tensors |= {"base_model.model.my_block.1.lora_B.weight": torch.ones(4, 2)}
    names = read_adapter_for(InMemoryWeights(tensors), build).meta_tensors.keys()
    assert names == {f"my_block.{number}{suffix}" for number in (0, 1) for suffix in PEFT}


PATTERNS = {"r": 4, "rank_pattern": {"to_k": 2}, "alpha_pattern": {"attn1.to_v": 3}}
TARGETS = ["to_q", "to_k", "to_v", "conv1"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (peft.LoraConfig(lora_alpha=8, use_rslora=True, target_modules=TARGETS, **PATTERNS), {}),
        (
            peft.LoraConfig(lora_alpha=8, use_dora=True, target_modules=TARGETS, **PATTERNS),
            {"safe_serialization": False},
        ),
        (peft.LoKrConfig(alpha=8, target_modules=TARGETS, **PATTERNS), {}),
        (peft.LoKrConfig(r=1, alpha=2, decompose_both=True, target_modules=TARGETS), {}),
    ],
)
def test_a_folder_that_peft_saved_gives_the_weights_that_peft_merges(runs, tmp_path, config, options):
    run = runs("sdxl")
    network = peft.get_peft_model(copy.deepcopy(run.plain), config)
    for parameter in filter(lambda p: p.requires_grad, network.parameters()):
        parameter.data += torch.randn_like(parameter) / 10
    network.save_pretrained(tmp_path, **options)
    merged = run.merged_with(run.imported(next(tmp_path.glob("adapter_model.*"))))
    torch.testing.assert_close(merged, dict(network.merge_and_unload().state_dict()))


def test_the_alpha_in_the_header_that_diffusers_saves_is_applied(runs, tmp_path):
    tensors, change = factors(run := runs("flux"), QKV[0], QKV[:1], PEFT)
    config = peft.LoraConfig(r=3, lora_alpha=12, target_modules=["to_q"]).to_dict()
    diffusers.FluxPipeline.save_lora_weights(tmp_path, tensors, transformer_lora_adapter_metadata=config)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 1}))
    assert_changes(run, run.imported(tmp_path / "pytorch_lora_weights.safetensors"), QKV[:1], 4 * change)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "which is not beside"),
        ("{", "cannot be read"),
        ("[1]", "is not a JSON object"),
        ('{"lora_alpha": "high"}', "has no valid alpha"),
        ('{"init_lora_weights": "pissa_niter_4"}', "belongs to changed base weights"),
    ],
)
def test_a_peft_file_whose_scale_is_unknown_is_refused(runs, tmp_path, config, message):
    tensors, _ = factors(run := runs("flux"), f"base_model.model.{QKV[0]}", QKV[:1], PEFT)
    if config:
        (tmp_path / "adapter_config.json").write_text(config)
    with pytest.raises(UserError, match=message):
        run.imported(saved(tensors, tmp_path / "adapter_model.safetensors"))


def test_a_fused_dora_is_split_with_its_magnitudes(runs):
    tensors, change = factors(run := runs("flux"), stem := "lora_unet_double_blocks_0_img_attn_qkv", QKV)
    base, magnitude = torch.cat([run.base[f"{layer}.weight"] for layer in QKV]), torch.rand(len(change), 1)
    change = magnitude * torch.nn.functional.normalize(base + change) - base
    assert_changes(run, imported(run, tensors | {f"{stem}.dora_scale": magnitude}), QKV, change)


@pytest.mark.parametrize("is_whole", [True, False])
def test_lycoris_applies_alpha_only_to_a_decomposed_factor(runs, is_whole):
    w1, left, right = torch.randn(4, 4), torch.randn(8, 2), torch.randn(2, 8)
    parts = {"lokr_w2": left @ right} if is_whole else {"lokr_w2_a": left, "lokr_w2_b": right}
    parts |= {"lokr_w1": w1, "alpha": torch.tensor(6.0)}
    adapters = imported(runs("flux"), {f"lycoris_transformer_blocks_0_attn_to_q.{key}": t for key, t in parts.items()})
    assert_changes(runs("flux"), adapters, QKV[:1], torch.kron(w1, left @ right) * (1 if is_whole else 3))


def test_what_is_not_the_denoisers_adapter_keeps_its_name(runs):
    tensors, _ = factors(run := runs("flux"), f"transformer.{QKV[0]}", QKV[:1], PEFT)
    others = (
        "lora_te1_text_model_encoder_layers_0_mlp_fc1.lora_down.weight",
        "text_encoder.a.lora_A.weight",
        "emb_params",
    )
    others += ("lora_unet_double_blocks_99_img_attn_qkv.alpha", f"transformer.{QKV[0]}.lora_B.bias")
    bias = {"transformer.proj_out.bias": torch.ones(16)}
    found = imported(run, tensors | bias | dict.fromkeys(others, torch.ones(2, 2))).meta_tensors
    assert found.keys() == {*others, "proj_out.bias", *(QKV[0] + suffix for suffix in PEFT)}


@pytest.mark.parametrize("name", ["hunyuan", "pyramid", "flux"])
def test_full_weights_are_not_taken_for_an_adapter(runs, name):
    assert imported(runs(name), runs(name).base | {"snake.alpha": torch.ones(3)}) is None


@pytest.mark.parametrize(
    ("file", "experts"),
    [("a_HighNoise", ["transformer"]), ("low_noise_model", ["transformer_2"]), ("a", ["transformer", "transformer_2"])],
)
def test_a_file_goes_to_the_expert_that_its_name_gives_or_else_to_both(runs, tmp_path, file, experts):
    tensors, _ = factors(run := runs("wan22"), "lora_unet_blocks_0_self_attn_q", ["transformer.blocks.0.attn1.to_q"])
    found = tensors_of(run.imported(saved(tensors, tmp_path / f"{file}.safetensors")))
    assert found.keys() == {f"{expert}.blocks.0.attn1.to_q{suffix}" for expert in experts for suffix in PEFT}


STEM = "lora_unet_double_blocks_0_img_attn_qkv"
DOWN, UP = (STEM + suffix for suffix in KOHYA)
LOKR = {DOWN: None, UP: None, f"{STEM}.lokr_w1": torch.ones(8, 4), f"{STEM}.lokr_w2": torch.ones(12, 8)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({UP: None}, "only one of its two factors"),
        ({UP: torch.ones(96, 2)}, r"factors of the shapes \[96, 2\] and \[3, 32\]"),
        ({UP: torch.ones(9216, 3)}, r"shape \[9216, 32\], but the model's is \[96, 32\]"),
        ({DOWN: torch.ones(3)}, "not a matrix"),
        ({f"{STEM}.alpha": torch.ones(2)}, "not a scalar"),
        ({f"{STEM}.alpha": torch.tensor(torch.nan)}, "not finite"),
        ({f"{STEM}.dora_scale": torch.ones(1, 32)}, "does not normalize each output channel"),
        ({f"{STEM}.lora_A.other.weight": torch.ones(3, 32)}, "several adapters"),
        ({QKV[0] + PEFT[0]: torch.ones(1, 32), QKV[0] + PEFT[1]: torch.ones(32, 1)}, "is a second adapter"),
        ({f"{STEM}.hada_w1_a": torch.ones(96, 3)}, "holds a LoHa adapter"),
        ({f"{STEM}.lora_mid.weight": torch.ones(3, 3)}, "Tucker"),
        (LOKR, "its factors cannot be split"),
        (LOKR | {f"{STEM}.lokr_w2": None}, "lacks some tensors"),
    ],
)
def test_an_adapter_that_cannot_be_loaded_exactly_is_refused(runs, change, message):
    tensors = factors(runs("flux"), STEM, QKV)[0] | change
    with pytest.raises(UserError, match=message):
        imported(runs("flux"), {key: tensor for key, tensor in tensors.items() if tensor is not None})
