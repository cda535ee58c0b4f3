"""Maps the layer names of the original HunyuanVideo to diffusers' names, which are also ours.

The original fuses some layers, such as q, k and v. Their parts are listed in the order of the fused output rows.
"""

import re

Blocks = dict[tuple[str, str], dict[str, tuple[str, ...]]]
"""For each list of blocks (the original's name, ours): each of the original's layers, and our layers that it fuses."""

_DOUBLE, _SINGLE = ("double_blocks", "transformer_blocks"), ("single_blocks", "single_transformer_blocks")
_REFINER = ("txt_in.individual_token_refiner.blocks", "context_embedder.token_refiner.refiner_blocks")
_BLOCKS: Blocks = {
    _DOUBLE: {
        "img_attn_qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
        "txt_attn_qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
        "img_attn_proj": ("attn.to_out.0",),
        "txt_attn_proj": ("attn.to_add_out",),
        "img_mlp.fc1": ("ff.net.0.proj",),
        "img_mlp.fc2": ("ff.net.2",),
        "txt_mlp.fc1": ("ff_context.net.0.proj",),
        "txt_mlp.fc2": ("ff_context.net.2",),
        "img_mod.linear": ("norm1.linear",),
        "txt_mod.linear": ("norm1_context.linear",),
    },
    _SINGLE: {
        "linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
        "linear2": ("proj_out",),
        "modulation.linear": ("norm.linear",),
    },
    _REFINER: {
        "mlp.fc1": ("ff.net.0.proj",),
        "mlp.fc2": ("ff.net.2",),
    },
}
NOT_ADAPTED: Blocks = {
    _DOUBLE: {
        "img_attn_q_norm": ("attn.norm_q",),
        "img_attn_k_norm": ("attn.norm_k",),
        "txt_attn_q_norm": ("attn.norm_added_q",),
        "txt_attn_k_norm": ("attn.norm_added_k",),
    },
    _SINGLE: {"q_norm": ("attn.norm_q",), "k_norm": ("attn.norm_k",)},
    _REFINER: {
        "norm1": ("norm1",),
        "norm2": ("norm2",),
        "self_attn_qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
        "self_attn_proj": ("attn.to_out.0",),
        "adaLN_modulation.1": ("norm_out.linear",),
    },
}
"""The layers that never have a LoRA adapter, and so appear only in full checkpoints."""
_FINAL = "final_layer.linear"
_ORIGINAL = {
    (ours, member): (theirs, layer)
    for (theirs, ours), layers in _BLOCKS.items()
    for layer, members in layers.items()
    for member in members
}


def original_layer(layer: str) -> str | None:
    """Return the original's layer that contains this layer of ours, or None if that cannot have an adapter."""
    if (match := re.fullmatch(r"(\D+)\.(\d+)\.(.+)", layer)) and (found := _ORIGINAL.get((match[1], match[3]))):
        return f"{found[0]}.{match[2]}.{found[1]}"
    return _FINAL if layer == "proj_out" else None


def all_adapters(blocks: int, single_blocks: int, refiner_blocks: int) -> dict[str, list[str]]:
    """Map every layer of the original that can have a LoRA adapter to our layers."""
    return {_FINAL: ["proj_out"]} | all_layers(_BLOCKS, blocks, single_blocks, refiner_blocks)


def all_layers(table: Blocks, blocks: int, single_blocks: int, refiner_blocks: int) -> dict[str, list[str]]:
    """Expand a table into full layer names, for a model with these numbers of blocks."""
    counts = zip(table.items(), (blocks, single_blocks, refiner_blocks), strict=True)
    return {
        f"{theirs}.{number}.{layer}": [f"{ours}.{number}.{member}" for member in members]
        for ((theirs, ours), layers), count in counts
        for number in range(count)
        for layer, members in layers.items()
    }
