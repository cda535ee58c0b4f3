"""Which of diffusers' layers lie behind each layer that the original adapts, in the order of its output rows."""

import re

_BLOCKS: dict[tuple[str, str], dict[str, tuple[str, ...]]] = {
    ("double_blocks", "transformer_blocks"): {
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
    ("single_blocks", "single_transformer_blocks"): {
        "linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
        "linear2": ("proj_out",),
        "modulation.linear": ("norm.linear",),
    },
    ("txt_in.individual_token_refiner.blocks", "context_embedder.token_refiner.refiner_blocks"): {
        "mlp.fc1": ("ff.net.0.proj",),
        "mlp.fc2": ("ff.net.2",),
    },
}
_FINAL = "final_layer.linear"
_ORIGINAL = {
    (ours, member): (theirs, layer)
    for (theirs, ours), layers in _BLOCKS.items()
    for layer, members in layers.items()
    for member in members
}


def original_layer(layer: str) -> str | None:
    if (match := re.fullmatch(r"(\D+)\.(\d+)\.(.+)", layer)) and (found := _ORIGINAL.get((match[1], match[3]))):
        return f"{found[0]}.{match[2]}.{found[1]}"
    return _FINAL if layer == "proj_out" else None


def all_adapters(blocks: int, single_blocks: int, refiner_blocks: int) -> dict[str, list[str]]:
    counts = zip(_BLOCKS.items(), (blocks, single_blocks, refiner_blocks), strict=True)
    return {_FINAL: ["proj_out"]} | {
        f"{theirs}.{number}.{layer}": [f"{ours}.{number}.{member}" for member in members]
        for ((theirs, ours), layers), count in counts
        for number in range(count)
        for layer, members in layers.items()
    }
