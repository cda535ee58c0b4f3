"""The layer names of the original HunyuanVideo and of ComfyUI, mapped to diffusers' names, which are also ours."""

from itertools import groupby

from runner.hub.adapter_names import Naming, Table, in_blocks

_DOUBLE, _SINGLE = ("double_blocks", "transformer_blocks"), ("single_blocks", "single_transformer_blocks")
_REFINER = ("txt_in.individual_token_refiner.blocks", "context_embedder.token_refiner.refiner_blocks")
_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
_ADAPTED_IN_BLOCKS: dict[tuple[str, str], Table] = {
    _DOUBLE: {
        "img_attn_qkv": _QKV,
        "txt_attn_qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
        "img_attn_proj": "attn.to_out.0",
        "txt_attn_proj": "attn.to_add_out",
        "img_mlp.fc1": "ff.net.0.proj",
        "img_mlp.fc2": "ff.net.2",
        "txt_mlp.fc1": "ff_context.net.0.proj",
        "txt_mlp.fc2": "ff_context.net.2",
        "img_mod.linear": "norm1.linear",
        "txt_mod.linear": "norm1_context.linear",
    },
    _SINGLE: {"linear1": (*_QKV, "proj_mlp"), "linear2": "proj_out", "modulation.linear": "norm.linear"},
    _REFINER: {"mlp.fc1": "ff.net.0.proj", "mlp.fc2": "ff.net.2"},
}
_OTHERS_IN_BLOCKS: dict[tuple[str, str], Table] = {
    _DOUBLE: {
        "img_attn_q_norm": "attn.norm_q",
        "img_attn_k_norm": "attn.norm_k",
        "txt_attn_q_norm": "attn.norm_added_q",
        "txt_attn_k_norm": "attn.norm_added_k",
    },
    _SINGLE: {"q_norm": "attn.norm_q", "k_norm": "attn.norm_k"},
    _REFINER: {
        "norm1": "norm1",
        "norm2": "norm2",
        "self_attn_qkv": _QKV,
        "self_attn_proj": "attn.to_out.0",
        "adaLN_modulation.1": "norm_out.linear",
    },
}
_FINAL = {"final_layer.linear": ("proj_out",)}
_OUTSIDE_BLOCKS = {
    "img_in.proj": "x_embedder.proj",
    "time_in.mlp.0": "time_text_embed.timestep_embedder.linear_1",
    "time_in.mlp.2": "time_text_embed.timestep_embedder.linear_2",
    "guidance_in.mlp.0": "time_text_embed.guidance_embedder.linear_1",
    "guidance_in.mlp.2": "time_text_embed.guidance_embedder.linear_2",
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
    "txt_in.input_embedder": "context_embedder.proj_in",
    "txt_in.t_embedder.mlp.0": "context_embedder.time_text_embed.timestep_embedder.linear_1",
    "txt_in.t_embedder.mlp.2": "context_embedder.time_text_embed.timestep_embedder.linear_2",
    "txt_in.c_embedder.linear_1": "context_embedder.time_text_embed.text_embedder.linear_1",
    "txt_in.c_embedder.linear_2": "context_embedder.time_text_embed.text_embedder.linear_2",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}


def _in_all(lists: dict[tuple[str, str], Table]) -> dict[str, tuple[str, ...]]:
    return {name: parts for names, layers in lists.items() for name, parts in in_blocks(*names, layers).items()}


def _respelled(naming: Naming, replacements: dict[str, str]) -> Naming:
    table = naming.table
    for old, new in replacements.items():
        table = {name.replace(old, new): parts for name, parts in table.items()}
    return Naming(table, naming.swapped)


_ADAPTED = Naming(_FINAL | _in_all(_ADAPTED_IN_BLOCKS))
ORIGINAL = Naming({**_ADAPTED.table, **_in_all(_OTHERS_IN_BLOCKS), **_OUTSIDE_BLOCKS}, swapped=("norm_out.linear",))
COMFYUI = _respelled(
    ORIGINAL, {"mlp.0": "in_layer", "mlp.2": "out_layer", "linear_1": "in_layer", "linear_2": "out_layer"}
)
"""ComfyUI's LoRA loader knows the original's names within the blocks, but only its own for the embedders."""
COMFYUI_MODULES = _respelled(
    COMFYUI,
    {"_attn_": "_attn.", "fc1": "0", "fc2": "2", "_mod.linear": "_mod.lin", "modulation.linear": "modulation.lin"},
)
"""The names of ComfyUI's own modules, which LoRAs that it trains or extracts have."""


def original_layer(layer: str) -> str | None:
    """Return the original's layer that contains this layer of ours, or None if its trainer gives that no adapter."""
    found = _ADAPTED.lookup(layer)
    return found[0] if found else None


def all_adapters(blocks: int, single_blocks: int, refiner_blocks: int) -> dict[str, list[str]]:
    """Map every layer that the original's trainer gives an adapter to our layers."""
    return _expanded(_ADAPTED, blocks, single_blocks, refiner_blocks)


def all_layers(blocks: int, single_blocks: int, refiner_blocks: int) -> dict[str, list[str]]:
    """Map every layer of the original to our layers."""
    return _expanded(ORIGINAL, blocks, single_blocks, refiner_blocks)


def _expanded(naming: Naming, *counts: int) -> dict[str, list[str]]:
    sizes = dict(zip((_DOUBLE[0], _SINGLE[0], _REFINER[0]), counts, strict=True))
    lists = [(key, [*rules]) for key, rules in groupby(naming.table.items(), lambda rule: rule[0].partition(".{}")[0])]
    return {
        theirs.format(number): [part.format(number) for part in ([parts] if isinstance(parts, str) else parts)]
        for blocks, rules in lists
        for number in range(sizes.get(blocks, 1))
        for theirs, parts in rules
    }
