"""Imports and exports HunyuanVideo weights: LoRA in the "kohya" and diffusers layouts, and the original checkpoint.

Neither the original's sampler nor diffusers' is given our LoRA alpha. So the scale alpha / rank is multiplied into the
B matrix on export, and divided out again on import.
"""

from __future__ import annotations

import safetensors.torch
import torch
from torch import Tensor

from runner.hub.files import metadata_table
from runner.hub.lora import LORA_A, LORA_B, is_adapter
from runner.hub.serialization import write_pickled
from runner.hub.weights import require_in_range, state_dict_in
from runner.plugin import (
    CastWeights,
    InMemoryWeights,
    Location,
    Lora,
    Shard,
    Shards,
    UserError,
    WeightSource,
    listing,
    read_tensors,
)
from runner.recipes.hunyuan.adapter_names import NOT_ADAPTED, all_adapters, all_layers, original_layer
from runner.recipes.hunyuan.config import HunyuanModel

KOHYA_FILE = "pytorch_lora_kohaya_weights.safetensors"
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
_KOHYA_PREFIX, _DIFFUSERS_PREFIX = "Hunyuan_video_I2V_lora_", "transformer."

Tensors = dict[str, Tensor]


def write_diffusers(weights: WeightSource, model: HunyuanModel, lora: Lora, out: Location) -> None:
    """Write the LoRA as a file for diffusers' `load_lora_weights`."""
    tensors = {_DIFFUSERS_PREFIX + key: tensor for key, tensor in _with_scale_folded_in(weights, lora).items()}
    (out / DIFFUSERS_FILE).write(safetensors.torch.save(tensors, {"format": "pt"}), durable=True)


def write_kohya(weights: WeightSource, model: HunyuanModel, lora: Lora, out: Location) -> None:
    """Write the LoRA in the original's "kohya" layout, in which fused layers have one A and a concatenated B."""
    dtype = weights.dtype if isinstance(weights, CastWeights) else torch.bfloat16
    tensors = _with_scale_folded_in(weights, lora)
    exported: dict[str, torch.Tensor] = {}
    if unsupported := [
        key.removesuffix(LORA_B)
        for key in tensors
        if key.endswith(LORA_B) and not original_layer(key.removesuffix(LORA_B))
    ]:
        raise UserError(f'The kohya layout cannot store the adapter of {unsupported[0]}. Use "diffusers".')
    for prefix, layers in _kohya_layers(model).items():
        if downs := [tensors[layer + LORA_A] for layer in layers if layer + LORA_A in tensors]:
            ups = [tensors.get(layer + LORA_B, torch.zeros(rows_of(layer, model), lora.rank)) for layer in layers]
            parts = {"lora_down.weight": downs[0], "lora_up.weight": torch.cat(ups), "alpha": torch.tensor(lora.rank)}
            # bfloat16 would round a rank such as 257.
            alpha_dtype = dtype if lora.rank <= 256 else torch.float32
            exported |= {f"{prefix}.{k}": t.to(alpha_dtype if k == "alpha" else dtype) for k, t in parts.items()}
    (out / KOHYA_FILE).write(safetensors.torch.save(exported), durable=True)


def read_adapter(weights: WeightSource, model: HunyuanModel, lora: Lora | None) -> WeightSource:
    """Return a kohya or diffusers LoRA under our names and our scale. A file that holds no LoRA is returned unchanged.

    A tensor that matches no layer keeps its name, so that the caller can report it.
    """
    if not any(key.startswith(_KOHYA_PREFIX) or is_adapter(key) for key in weights.meta_tensors):
        return weights
    if lora is None:
        raise UserError("the file holds a LoRA, but there is no [lora] table. Add one, with the file's rank.")
    tensors = read_tensors(weights, weights.meta_tensors)
    tensors = {key.removeprefix(_DIFFUSERS_PREFIX): tensor for key, tensor in _from_kohya(tensors, model).items()}
    shared: Tensors = {}
    problems = []
    for layer in sorted({key.rpartition(".lora_")[0] for key in tensors if is_adapter(key)}):
        if layer + LORA_A not in tensors or layer + LORA_B not in tensors:
            problems.append(f"{layer} has only one of its two factors")
            continue
        down = tensors[layer + LORA_A]
        if down.ndim != 2 or tensors.get(f"{layer}.alpha", torch.ones(())).numel() != 1:
            problems.append(f"{layer} has an A that is not a matrix, or an alpha that is not a scalar")
            continue
        if len(down) != lora.rank:
            raise UserError(f"the file's adapters have the rank {len(down)}, but lora.rank is {lora.rank}.")
        if not torch.equal(shared.setdefault(original_layer(layer) or layer, down), down):
            problems.append(f"{layer} has an A of its own, but here all of {original_layer(layer)} shares one")
        alpha = float(tensors.pop(f"{layer}.alpha", _alpha_from_metadata(weights) or lora.rank))
        tensors[layer + LORA_B] = tensors[layer + LORA_B] * (alpha / lora.rank / lora.scale)
    if problems:
        raise UserError(f"the file's adapters cannot be loaded:\n{listing(problems, 10)}")
    return InMemoryWeights(tensors)


def _alpha_from_metadata(weights: WeightSource) -> float | None:
    """Return the LoRA alpha from the peft config that diffusers may store in the file's header."""
    header = metadata_table(getattr(weights, "metadata", {}), "lora_adapter_metadata")
    if header.get(f"{_DIFFUSERS_PREFIX}alpha_pattern") or header.get(f"{_DIFFUSERS_PREFIX}use_rslora"):
        raise UserError("the file's adapters use alpha_pattern or rsLoRA, which [lora] does not support.")
    return header.get(f"{_DIFFUSERS_PREFIX}lora_alpha")


def _from_kohya(tensors: Tensors, model: HunyuanModel) -> Tensors:
    """Rename kohya tensors to ours, and split each fused layer's B among the layers that it fuses."""
    for prefix, layers in _kohya_layers(model).items():
        down, up, alpha = (f"{prefix}.{key}" for key in ("lora_down.weight", "lora_up.weight", "alpha"))
        rows = [rows_of(layer, model) for layer in layers]
        if down in tensors and up in tensors and (len(layers) == 1 or len(tensors[up]) == sum(rows)):
            shared = {LORA_A: tensors.pop(down), **({".alpha": tensors.pop(alpha)} if alpha in tensors else {})}
            ups = tensors.pop(up).split(rows) if len(layers) > 1 else [tensors.pop(up)]
            for layer, part in zip(layers, ups, strict=True):
                tensors |= {layer + suffix: tensor for suffix, tensor in (shared | {LORA_B: part}).items()}
    return tensors


def _with_scale_folded_in(weights: WeightSource, lora: Lora) -> Tensors:
    """Return the tensors with the LoRA scale multiplied into B in float32, then cast back to their own dtypes."""
    tensors = read_tensors(weights, {key: meta.float() for key, meta in weights.meta_tensors.items()})
    for key, tensor in tensors.items():
        require_in_range(
            key, tensor.mul_(lora.scale) if key.endswith(LORA_B) else tensor, weights.meta_tensors[key].dtype
        )
    return {key: tensor.to(weights.meta_tensors[key].dtype) for key, tensor in tensors.items()}


def _kohya_layers(model: HunyuanModel) -> dict[str, list[str]]:
    """Map each layer's key prefix in a kohya file to our layers."""
    adapters = all_adapters(model.blocks, model.single_blocks, model.refiner_blocks)
    return {_KOHYA_PREFIX + name.replace(".", "_"): layers for name, layers in adapters.items()}


def rows_of(layer: str, model: HunyuanModel) -> int:
    """Return how many output rows of the original's fused layer belong to this layer of ours."""
    return model.heads * model.head_size * (4 if layer.endswith("proj_mlp") else 1)


FILE = "mp_rank_00_model_states.pt"
_SWAPPED_HALVES = "final_layer.adaLN_modulation.1"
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
    _SWAPPED_HALVES: "norm_out.linear",
}


def _layer_map(model: HunyuanModel) -> dict[str, list[str]]:
    """Map each of the original's layers to the layers of ours that it fuses, in the order of its output rows."""
    adapted = all_adapters(model.blocks, model.single_blocks, model.refiner_blocks)
    others = all_layers(NOT_ADAPTED, model.blocks, model.single_blocks, model.refiner_blocks)
    return adapted | others | {theirs: [ours] for theirs, ours in _OUTSIDE_BLOCKS.items()}


def _tensor_map(model: HunyuanModel) -> dict[str, list[str]]:
    layers = _layer_map(model).items()
    return {
        f"{theirs}.{leaf}": [f"{layer}.{leaf}" for layer in ours]
        for theirs, ours in layers
        for leaf in ("weight", "bias")
    }


def _swap_halves(name: str, tensor: Tensor) -> Tensor:
    """Swap the final adaLN's shift and scale, which the original and diffusers store in opposite orders."""
    return tensor.roll(len(tensor) // 2, 0) if name.startswith(_SWAPPED_HALVES) else tensor


class _UnfusedWeights:
    """The original's tensors, split and renamed to ours, and read one at a time. Unknown tensors keep their names."""

    def __init__(self, source: WeightSource, model: HunyuanModel) -> None:
        self._source, known = source, _tensor_map(model)
        self._slices: dict[str, tuple[str, slice]] = {}
        for theirs, meta in source.meta_tensors.items():
            ours = known.get(theirs, [theirs])
            rows = [rows_of(name.rpartition(".")[0], model) for name in ours]
            if len(ours) == 1 or len(meta) != sum(rows):
                # A fused tensor of an unexpected size is not split, so that the caller reports its shape.
                self._slices[ours[0]] = theirs, slice(None)
            else:
                self._slices |= {
                    name: (theirs, slice(sum(rows[:n]), sum(rows[: n + 1]))) for n, name in enumerate(ours)
                }
        self.meta_tensors = {
            name: _slice_rows(source.meta_tensors[theirs], rows) for name, (theirs, rows) in self._slices.items()
        }

    def fill(self, targets: Shards) -> None:
        by_tensor: dict[str, list[str]] = {}
        for name in targets:
            by_tensor.setdefault(self._slices[name][0], []).append(name)
        for theirs, names in by_tensor.items():
            fused = _swap_halves(
                theirs, read_tensors(self._source, {theirs: self._source.meta_tensors[theirs]})[theirs]
            )
            for name in names:
                targets[name].copy_from(Shard.whole(_slice_rows(fused, self._slices[name][1])))


def _slice_rows(tensor: Tensor, rows: slice) -> Tensor:
    return tensor[rows] if tensor.ndim else tensor


def read_checkpoint(file: WeightSource, model: HunyuanModel) -> WeightSource:
    """Return the original's checkpoint under our tensor names. A file in any other layout is returned unchanged."""
    weights = state_dict_in(file, "module", [])
    return _UnfusedWeights(weights, model) if "img_in.proj.weight" in weights.meta_tensors else file


def write_checkpoint(weights: WeightSource, model: HunyuanModel, out: Location) -> None:
    """Write the weights as a checkpoint in the original's layout, with its fused layers."""
    tensors = {}
    for theirs, ours in _tensor_map(model).items():
        if ours[0] in weights.meta_tensors:
            parts = read_tensors(weights, {name: weights.meta_tensors[name] for name in ours})
            tensors[theirs] = _swap_halves(theirs, torch.cat([*parts.values()]))
    write_pickled({"module": tensors}, out / FILE)
