"""What ComfyUI's LoRA loader does with a file, restated from its source and independently of runner's name tables.

The sources are comfy/lora.py, comfy/utils.py, comfy/weight_adapter/ and the models in comfy/ldm/.
"""

import re

import torch

_FLUXES = (
    r"double_blocks\.\d+\.(img|txt)_(attn\.qkv|attn\.proj|mlp\.[02]|mod\.lin)",
    r"single_blocks\.\d+\.(linear[12]|modulation\.lin)",
    r"(time|vector|guidance)_in\.(in|out)_layer|final_layer\.(linear|adaLN_modulation\.1)",
)
_SPATIAL = r"proj_(in|out)|transformer_blocks\.\d+\.(attn[12]\.to_([qkv]|out\.0)|ff\.net\.(0\.proj|2))"
_RESIDUAL = r"in_layers\.2|emb_layers\.1|out_layers\.3|skip_connection"
MODULES = {
    "flux": (*_FLUXES, "(img|txt)_in"),
    "flux2_klein": (*_FLUXES, "(img|txt)_in", r"(double_stream_modulation_(img|txt)|single_stream_modulation)\.lin"),
    "qwen_image": (
        r"transformer_blocks\.\d+\.attn\.(to_[qkv]|add_[qkv]_proj|to_out\.0|to_add_out)",
        r"transformer_blocks\.\d+\.(img|txt)_(mod\.1|mlp\.net\.(0\.proj|2))",
        r"(img|txt)_in|time_text_embed\.timestep_embedder\.linear_[12]|norm_out\.linear|proj_out",
    ),
    "z_image": (
        r"(layers|(noise|context)_refiner)\.\d+\.(attention\.(qkv|out)|feed_forward\.w[123]|adaLN_modulation\.0)",
        r"x_embedder|cap_embedder\.1|t_embedder\.mlp\.[02]|final_layer\.(linear|adaLN_modulation\.1)",
    ),
    "krea2": (
        r"(txtfusion\.(layerwise|refiner)_)?blocks\.\d+\.(attn\.(w[qkvo]|gate)|mlp\.(gate|up|down))",
        r"first|tmlp\.[02]|tproj\.1|txtmlp\.[13]|txtfusion\.projector|last\.linear",
    ),
    "wan": (
        r"blocks\.\d+\.((self|cross)_attn\.[qkvo]|cross_attn\.[kv]_img|ffn\.[02])",
        r"patch_embedding|(text|time)_embedding\.[02]|time_projection\.1|head\.head|img_emb\.proj\.[13]",
    ),
    "sd3": (
        r"joint_blocks\.\d+\.(x|context)_block\.(attn2?\.(qkv|proj)|mlp\.fc[12]|adaLN_modulation\.1)",
        r"x_embedder\.proj|context_embedder|[ty]_embedder\.mlp\.[02]|final_layer\.(linear|adaLN_modulation\.1)",
    ),
    "sdxl": (
        rf"(input|output)_blocks\.\d+\.(0\.({_RESIDUAL})|1\.({_SPATIAL}))",
        rf"middle_block\.([02]\.({_RESIDUAL})|1\.({_SPATIAL}))",
        r"input_blocks\.(0\.0|\d+\.0\.op)|output_blocks\.\d+\.[12]\.conv|time_embed\.[02]|label_emb\.0\.[02]|out\.2",
    ),
    "hunyuan": (
        *_FLUXES,
        r"img_in\.proj|txt_in\.(input_embedder|[tc]_embedder\.(in|out)_layer)",
        r"txt_in\.individual_token_refiner\.blocks\.\d+\.(self_attn\.(qkv|proj)|mlp\.[02]|adaLN_modulation\.1)",
    ),
}
"""The linear layers and convolutions of each of ComfyUI's models."""

_FLUX_SLICES = {
    r"transformer_blocks\.(\d+)\.attn\.to_(?P<part>[qkv])": r"double_blocks.\1.img_attn.qkv",
    r"transformer_blocks\.(\d+)\.attn\.add_(?P<part>[qkv])_proj": r"double_blocks.\1.txt_attn.qkv",
    r"single_transformer_blocks\.(\d+)\.(?:attn\.to|proj)_(?P<part>[qkv]|mlp)": r"single_blocks.\1.linear1",
}
_SLICES = {
    "flux": _FLUX_SLICES,
    "flux2_klein": _FLUX_SLICES,
    "z_image": {r"(\w+\.\d+)\.attention\.to_(?P<part>[qkv])": r"\1.attention.qkv"},
    "sd3": {
        r"transformer_blocks\.(\d+)\.(attn2?)\.to_(?P<part>[qkv])": r"joint_blocks.\1.x_block.\2.qkv",
        r"transformer_blocks\.(\d+)\.attn\.add_(?P<part>[qkv])_proj": r"joint_blocks.\1.context_block.attn.qkv",
    },
}
"""The names after "transformer." that patch some rows of a fused layer. Hunyuan has none."""

_HUNYUAN_ALIASES = {"_attn_qkv": "_attn.qkv", "_attn_proj": "_attn.proj", "mlp.fc1": "mlp.0", "mlp.fc2": "mlp.2"}
_HUNYUAN_ALIASES |= {"_mod.linear": "_mod.lin", ".modulation.linear": ".modulation.lin"}
_HUNYUAN_RENAMED_AT_LOAD = {"_in.mlp.0": "_in.in_layer", "_in.mlp.2": "_in.out_layer"}
_HUNYUAN_RENAMED_AT_LOAD |= {"t_embedder.mlp.0": "t_embedder.in_layer", "t_embedder.mlp.2": "t_embedder.out_layer"}
_HUNYUAN_RENAMED_AT_LOAD |= {
    "c_embedder.linear_1": "c_embedder.in_layer",
    "c_embedder.linear_2": "c_embedder.out_layer",
}


def _replaced(name, replacements):
    for old, new in replacements.items():
        name = name.replace(old, new)
    return name


def loaded(family, checkpoint):
    """Return a diffusion model's file under the names of ComfyUI's modules."""
    renamed = _HUNYUAN_ALIASES | _HUNYUAN_RENAMED_AT_LOAD if family == "hunyuan" else {}
    return {_replaced(key.removeprefix("model.diffusion_model."), renamed): t.clone() for key, t in checkpoint.items()}


def patched(family, checkpoint, lora):
    """Return the loaded model with the LoRA applied. A key that ComfyUI would not load is an error."""
    weights, lora = loaded(family, checkpoint), dict(lora)
    names = [key.removesuffix(".weight") for key in weights if key.endswith(".weight")]
    modules = {name.replace(".", "_"): name for name in names if re.fullmatch("|".join(MODULES[family]), name)}
    for stem in {re.sub(r"\.(lora_|lokr_|alpha$).*", "", key) for key in lora}:
        target = _target(family, stem, weights, modules)
        if f"{stem}.lokr_w1" in lora:
            w2 = lora.pop(f"{stem}.lokr_w2", None)
            w2 = lora.pop(f"{stem}.lokr_w2_a") @ lora.pop(f"{stem}.lokr_w2_b") if w2 is None else w2
            w1 = lora.pop(f"{stem}.lokr_w1")
            change = torch.kron(w1[..., None, None] if w2.ndim == 4 else w1, w2)
        else:
            names = ("lora_up", "lora_down") if f"{stem}.lora_up.weight" in lora else ("lora_B", "lora_A")
            up, down = (lora.pop(f"{stem}.{name}.weight").flatten(1) for name in names)
            change = up @ down * lora.pop(f"{stem}.alpha", len(down)) / len(down)
        target += change.reshape(target.shape)
    assert not lora
    return weights


def _target(family, stem, weights, modules):
    """Return the weight, or the rows of it, that a key patches. `modules` is keyed by names with underscores."""
    name = _replaced(stem, _HUNYUAN_ALIASES if family == "hunyuan" else {})
    if name.startswith("diffusion_model.") and name.removeprefix("diffusion_model.") in modules.values():
        return weights[f"{name.removeprefix('diffusion_model.')}.weight"]
    if stem.startswith("lora_unet_") and (module := modules.get(stem.removeprefix("lora_unet_"))):
        return weights[f"{module}.weight"]
    for pattern, fused in _SLICES.get(family, {}).items():
        if (match := re.fullmatch(rf"transformer\.{pattern}", stem)) and (
            module := match.expand(fused)
        ) in modules.values():
            weight = weights[f"{module}.weight"]
            width, index = weight.shape[1], ["q", "k", "v", "mlp"].index(match["part"])
            return weight.narrow(0, index * width, 4 * width if match["part"] == "mlp" else width)
    raise AssertionError(f"ComfyUI does not map {stem}")
