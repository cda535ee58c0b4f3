"""The layer names in each denoiser's original code, which ComfyUI, kohya's trainers and diffusion-pipe also use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from runner.hub.adapter_names import Naming, Table, in_blocks

CHECKPOINT_PREFIX = "model.diffusion_model."
"""The denoiser's prefix in a file that may also hold the VAE and the text encoders."""


@dataclass(frozen=True)
class Original(Naming):
    """A denoiser's original names, and what other tools do with them."""

    prefix: str = ""
    """The prefix of its tensors in a single file."""
    has_kohya_form: bool = True
    """Whether kohya's sd-scripts or musubi-tuner name their adapters after these layers."""


_QKV, _ADDED_QKV = ("attn.to_q", "attn.to_k", "attn.to_v"), ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
_DOUBLE, _SINGLE = ("double_blocks", "transformer_blocks"), ("single_blocks", "single_transformer_blocks")
_LAST_NORM = "norm_out.linear"
_FINAL_LAYER = {"final_layer.adaLN_modulation.1": _LAST_NORM, "final_layer.linear": "proj_out"}


def _mlp(first: str, second: str, ours: str) -> dict[str, str]:
    """Return the table for one of diffusers' two-layer embedders."""
    return {first: f"{ours}.linear_1", second: f"{ours}.linear_2"}


_BOTH_FLUXES: Table = {
    **in_blocks(
        *_DOUBLE,
        {
            "img_attn.qkv": _QKV,
            "txt_attn.qkv": _ADDED_QKV,
            "img_attn.proj": "attn.to_out.0",
            "txt_attn.proj": "attn.to_add_out",
            "img_attn.norm.query_norm.scale": "attn.norm_q.weight",
            "img_attn.norm.key_norm.scale": "attn.norm_k.weight",
            "txt_attn.norm.query_norm.scale": "attn.norm_added_q.weight",
            "txt_attn.norm.key_norm.scale": "attn.norm_added_k.weight",
        },
    ),
    **in_blocks(*_SINGLE, {"norm.query_norm.scale": "attn.norm_q.weight", "norm.key_norm.scale": "attn.norm_k.weight"}),
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    **_FINAL_LAYER,
}
_FLUX: Table = {
    **_BOTH_FLUXES,
    **in_blocks(
        *_DOUBLE,
        {
            "img_mod.lin": "norm1.linear",
            "txt_mod.lin": "norm1_context.linear",
            "img_mlp.0": "ff.net.0.proj",
            "img_mlp.2": "ff.net.2",
            "txt_mlp.0": "ff_context.net.0.proj",
            "txt_mlp.2": "ff_context.net.2",
        },
    ),
    **in_blocks(*_SINGLE, {"linear1": (*_QKV, "proj_mlp"), "linear2": "proj_out", "modulation.lin": "norm.linear"}),
    **_mlp("time_in.in_layer", "time_in.out_layer", "time_text_embed.timestep_embedder"),
    **_mlp("vector_in.in_layer", "vector_in.out_layer", "time_text_embed.text_embedder"),
    **_mlp("guidance_in.in_layer", "guidance_in.out_layer", "time_text_embed.guidance_embedder"),
}
_FLUX2: Table = {
    **_BOTH_FLUXES,
    **in_blocks(
        *_DOUBLE,
        {
            "img_mlp.0": "ff.linear_in",
            "img_mlp.2": "ff.linear_out",
            "txt_mlp.0": "ff_context.linear_in",
            "txt_mlp.2": "ff_context.linear_out",
        },
    ),
    **in_blocks(*_SINGLE, {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}),
    **_mlp("time_in.in_layer", "time_in.out_layer", "time_guidance_embed.timestep_embedder"),
    **_mlp("guidance_in.in_layer", "guidance_in.out_layer", "time_guidance_embed.guidance_embedder"),
    "double_stream_modulation_{}.lin": "double_stream_modulation_{}.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
}
_SD3: Table = {
    **in_blocks(
        "joint_blocks",
        "transformer_blocks",
        {
            "x_block.attn.qkv": _QKV,
            "x_block.attn.proj": "attn.to_out.0",
            "x_block.attn.ln_q": "attn.norm_q",
            "x_block.attn.ln_k": "attn.norm_k",
            "x_block.attn2.qkv": ("attn2.to_q", "attn2.to_k", "attn2.to_v"),
            "x_block.attn2.proj": "attn2.to_out.0",
            "x_block.attn2.ln_q": "attn2.norm_q",
            "x_block.attn2.ln_k": "attn2.norm_k",
            "x_block.adaLN_modulation.1": "norm1.linear",
            "x_block.mlp.fc1": "ff.net.0.proj",
            "x_block.mlp.fc2": "ff.net.2",
            "context_block.attn.qkv": _ADDED_QKV,
            "context_block.attn.proj": "attn.to_add_out",
            "context_block.attn.ln_q": "attn.norm_added_q",
            "context_block.attn.ln_k": "attn.norm_added_k",
            "context_block.adaLN_modulation.1": "norm1_context.linear",
            "context_block.mlp.fc1": "ff_context.net.0.proj",
            "context_block.mlp.fc2": "ff_context.net.2",
        },
    ),
    "x_embedder.proj": "pos_embed.proj",
    "pos_embed": "pos_embed.pos_embed",
    **_mlp("t_embedder.mlp.0", "t_embedder.mlp.2", "time_text_embed.timestep_embedder"),
    **_mlp("y_embedder.mlp.0", "y_embedder.mlp.2", "time_text_embed.text_embedder"),
    **_FINAL_LAYER,
}
_Z_IMAGE: Table = {
    "{}.attention.qkv": ("{}.attention.to_q", "{}.attention.to_k", "{}.attention.to_v"),
    "{}.attention.out": "{}.attention.to_out.0",
    "{}.attention.q_norm": "{}.attention.norm_q",
    "{}.attention.k_norm": "{}.attention.norm_k",
    "x_embedder": "all_x_embedder.2-1",
    "final_layer.{}": "all_final_layer.2-1.{}",
}
_KREA2_BLOCK = {
    "attn.wq": "attn.to_q",
    "attn.wk": "attn.to_k",
    "attn.wv": "attn.to_v",
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    "attn.qknorm.qnorm.scale": "attn.norm_q.weight",
    "attn.qknorm.knorm.scale": "attn.norm_k.weight",
    "mlp.gate": "ff.gate",
    "mlp.up": "ff.up",
    "mlp.down": "ff.down",
    "prenorm.scale": "norm1.weight",
    "postnorm.scale": "norm2.weight",
    "mod.lin": "scale_shift_table",
}
_KREA2: Table = {
    **in_blocks("blocks", "transformer_blocks", _KREA2_BLOCK),
    **in_blocks("txtfusion", "text_fusion", _KREA2_BLOCK),
    "txtfusion.projector": "text_fusion.projector",
    "first": "img_in",
    **_mlp("tmlp.0", "tmlp.2", "time_embed"),
    "tproj.1": "time_mod_proj",
    "txtmlp.0.scale": "txt_in.norm.weight",
    **_mlp("txtmlp.1", "txtmlp.3", "txt_in"),
    "last.linear": "final_layer.linear",
    "last.norm.scale": "final_layer.norm.weight",
    "last.modulation.lin": "final_layer.scale_shift_table",
}
_WAN_ATTENTION = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_k_img": "norm_added_k",
}
_WAN: Table = {
    **in_blocks(
        "blocks",
        "blocks",
        {
            **{f"self_attn.{theirs}": f"attn1.{ours}" for theirs, ours in _WAN_ATTENTION.items()},
            **{f"cross_attn.{theirs}": f"attn2.{ours}" for theirs, ours in _WAN_ATTENTION.items()},
            "ffn.0": "ffn.net.0.proj",
            "ffn.2": "ffn.net.2",
            "norm3": "norm2",
            "modulation": "scale_shift_table",
        },
    ),
    **_mlp("time_embedding.0", "time_embedding.2", "condition_embedder.time_embedder"),
    **_mlp("text_embedding.0", "text_embedding.2", "condition_embedder.text_embedder"),
    "time_projection.1": "condition_embedder.time_proj",
    "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
    "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
    "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
    "img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
}
_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_UNET_ENDS = {
    "input_blocks.0.0": "conv_in",
    **_mlp("time_embed.0", "time_embed.2", "time_embedding"),
    **_mlp("label_emb.0.0", "label_emb.0.2", "add_embedding"),
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}


def _sd3(config: Mapping[str, Any]) -> Original:
    # The last block only normalizes the text, with the same kind of layer as the network's output.
    swapped = (_LAST_NORM, f"transformer_blocks.{config['num_layers'] - 1}.norm1_context.linear")
    return Original(_SD3, swapped, prefix=CHECKPOINT_PREFIX)


def _unet(config: Mapping[str, Any]) -> Original | None:
    """Return the names of Stability's UNet, which numbers its layers through all levels. Other UNets have none."""
    if not set(config["down_block_types"]) <= {"DownBlock2D", "CrossAttnDownBlock2D"}:
        return None
    table, levels = dict(_UNET_ENDS), len(config["down_block_types"])
    depths = config["layers_per_block"]
    depths = [depths] * levels if isinstance(depths, int) else depths

    def add(theirs: str, ours: str, index: int, position: int = 0) -> None:
        table.update({f"{theirs}.{position}.{a}": f"{ours}.resnets.{index}.{b}" for a, b in _RESNET.items()})
        table[f"{theirs}.{position + 1}.{{}}"] = f"{ours}.attentions.{index}.{{}}"

    number = 1
    for level, depth in enumerate(depths):
        for index in range(depth):
            add(f"input_blocks.{number + index}", f"down_blocks.{level}", index)
        table[f"input_blocks.{number + depth}.0.op"] = f"down_blocks.{level}.downsamplers.0.conv"
        number += depth + 1
    for index in range(2):
        add("middle_block", "mid_block", index, 2 * index)
    number = 0
    for level, (depth, kind) in enumerate(zip(reversed(depths), config["up_block_types"], strict=True)):
        for index in range(depth + 1):
            add(f"output_blocks.{number + index}", f"up_blocks.{level}", index)
        position = 2 if "Attn" in kind else 1
        table[f"output_blocks.{number + depth}.{position}.conv"] = f"up_blocks.{level}.upsamplers.0.conv"
        number += depth + 1
    return Original(table, prefix=CHECKPOINT_PREFIX)


_ORIGINALS: dict[str, Original | Callable[[Mapping[str, Any]], Original | None]] = {
    "FluxTransformer2DModel": Original(_FLUX, (_LAST_NORM,)),
    "Flux2Transformer2DModel": Original(_FLUX2, (_LAST_NORM,)),
    "QwenImageTransformer2DModel": Original(),
    "ZImageTransformer2DModel": Original(_Z_IMAGE, has_kohya_form=False),
    "Krea2Transformer2DModel": Original(_KREA2, vectors=(".mod.lin",), has_kohya_form=False),
    "WanTransformer3DModel": Original(_WAN),
    "SD3Transformer2DModel": _sd3,
    "UNet2DConditionModel": _unet,
}


def original_of(denoiser: Any) -> Original | None:
    """Return the original's names for a diffusers model, or None if they are not known."""
    found = _ORIGINALS.get(type(denoiser).__name__)
    return found(denoiser.config) if callable(found) else found
