"""A LoRA in the original's "kohya" layout and in diffusers'.

Neither of their samplers is told our alpha, so alpha / rank goes into B on the way out, and comes off on the way in.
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
_KOHYA, _DIFFUSERS = "Hunyuan_video_I2V_lora_", "transformer."

Tensors = dict[str, Tensor]


def write_diffusers(weights: WeightSource, model: HunyuanModel, lora: Lora, out: Location) -> None:
    tensors = {_DIFFUSERS + key: tensor for key, tensor in _scaled(weights, lora).items()}
    (out / DIFFUSERS_FILE).write(safetensors.torch.save(tensors, {"format": "pt"}), durable=True)


def write_kohya(weights: WeightSource, model: HunyuanModel, lora: Lora, out: Location) -> None:
    dtype = weights.dtype if isinstance(weights, CastWeights) else torch.bfloat16
    tensors = _scaled(weights, lora)
    found: dict[str, torch.Tensor] = {}
    if stray := [
        key.removesuffix(LORA_B)
        for key in tensors
        if key.endswith(LORA_B) and not original_layer(key.removesuffix(LORA_B))
    ]:
        raise UserError(f'The kohya layout has no place for the adapter of {stray[0]}. Use "diffusers".')
    for stem, layers in _stems(model).items():
        if downs := [tensors[layer + LORA_A] for layer in layers if layer + LORA_A in tensors]:
            ups = [tensors.get(layer + LORA_B, torch.zeros(rows_of(layer, model), lora.rank)) for layer in layers]
            parts = {"lora_down.weight": downs[0], "lora_up.weight": torch.cat(ups), "alpha": torch.tensor(lora.rank)}
            # bfloat16 would round a rank such as 257.
            exact = dtype if lora.rank <= 256 else torch.float32
            found |= {f"{stem}.{k}": t.to(exact if k == "alpha" else dtype) for k, t in parts.items()}
    (out / KOHYA_FILE).write(safetensors.torch.save(found), durable=True)


def read_adapter(weights: WeightSource, model: HunyuanModel, lora: Lora | None) -> WeightSource:
    """A file that is no adapter comes back as it is. So does a tensor that has no place, for the caller to refuse."""
    if not any(key.startswith(_KOHYA) or is_adapter(key) for key in weights.meta_tensors):
        return weights
    if lora is None:
        raise UserError("the file holds a LoRA, but there is no [lora] table. Add one, with the file's rank.")
    tensors = read_tensors(weights, weights.meta_tensors)
    tensors = {key.removeprefix(_DIFFUSERS): tensor for key, tensor in _from_kohya(tensors, model).items()}
    shared: Tensors = {}
    mistakes = []
    for layer in sorted({key.rpartition(".lora_")[0] for key in tensors if is_adapter(key)}):
        if layer + LORA_A not in tensors or layer + LORA_B not in tensors:
            mistakes.append(f"{layer} has only one of its two factors")
            continue
        down = tensors[layer + LORA_A]
        if down.ndim != 2 or tensors.get(f"{layer}.alpha", torch.ones(())).numel() != 1:
            mistakes.append(f"{layer} has an A that is no matrix, or an alpha that is not one number")
            continue
        if len(down) != lora.rank:
            raise UserError(f"the file's adapters have the rank {len(down)}, but lora.rank is {lora.rank}.")
        if not torch.equal(shared.setdefault(original_layer(layer) or layer, down), down):
            mistakes.append(f"{layer} has an A of its own, but here all of {original_layer(layer)} shares one")
        alpha = float(tensors.pop(f"{layer}.alpha", _stated_alpha(weights) or lora.rank))
        tensors[layer + LORA_B] = tensors[layer + LORA_B] * (alpha / lora.rank / lora.scale)
    if mistakes:
        raise UserError(f"the file's adapters do not fit:\n{listing(mistakes, 10)}")
    return InMemoryWeights(tensors)


def _stated_alpha(weights: WeightSource) -> float | None:
    """diffusers may keep peft's settings in the file's header."""
    header = metadata_table(getattr(weights, "metadata", {}), "lora_adapter_metadata")
    if header.get(f"{_DIFFUSERS}alpha_pattern") or header.get(f"{_DIFFUSERS}use_rslora"):
        raise UserError("the file's adapters have alphas by pattern or by rsLoRA, which [lora] cannot follow.")
    return header.get(f"{_DIFFUSERS}lora_alpha")


def _from_kohya(tensors: Tensors, model: HunyuanModel) -> Tensors:
    for stem, layers in _stems(model).items():
        down, up, alpha = (f"{stem}.{key}" for key in ("lora_down.weight", "lora_up.weight", "alpha"))
        rows = [rows_of(layer, model) for layer in layers]
        if down in tensors and up in tensors and (len(layers) == 1 or len(tensors[up]) == sum(rows)):
            shared = {LORA_A: tensors.pop(down), **({".alpha": tensors.pop(alpha)} if alpha in tensors else {})}
            ups = tensors.pop(up).split(rows) if len(layers) > 1 else [tensors.pop(up)]
            for layer, own in zip(layers, ups, strict=True):
                tensors |= {layer + ending: tensor for ending, tensor in (shared | {LORA_B: own}).items()}
    return tensors


def _scaled(weights: WeightSource, lora: Lora) -> Tensors:
    """In the source's dtypes, rounded only once."""
    tensors = read_tensors(weights, {key: meta.float() for key, meta in weights.meta_tensors.items()})
    for key, tensor in tensors.items():
        require_in_range(
            key, tensor.mul_(lora.scale) if key.endswith(LORA_B) else tensor, weights.meta_tensors[key].dtype
        )
    return {key: tensor.to(weights.meta_tensors[key].dtype) for key, tensor in tensors.items()}


def _stems(model: HunyuanModel) -> dict[str, list[str]]:
    adapters = all_adapters(model.blocks, model.single_blocks, model.refiner_blocks)
    return {_KOHYA + name.replace(".", "_"): layers for name, layers in adapters.items()}


def rows_of(layer: str, model: HunyuanModel) -> int:
    """Of a part of a fused layer."""
    return model.heads * model.head_size * (4 if layer.endswith("proj_mlp") else 1)


FILE = "mp_rank_00_model_states.pt"
_SWAPPED = "final_layer.adaLN_modulation.1"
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
    _SWAPPED: "norm_out.linear",
}


def _layers(model: HunyuanModel) -> dict[str, list[str]]:
    """For each of the original's layers, ours, in the order of its output rows."""
    adapted = all_adapters(model.blocks, model.single_blocks, model.refiner_blocks)
    others = all_layers(NOT_ADAPTED, model.blocks, model.single_blocks, model.refiner_blocks)
    return adapted | others | {theirs: [ours] for theirs, ours in _OUTSIDE_BLOCKS.items()}


def _tensors(model: HunyuanModel) -> dict[str, list[str]]:
    layers = _layers(model).items()
    return {
        f"{theirs}.{leaf}": [f"{own}.{leaf}" for own in ours] for theirs, ours in layers for leaf in ("weight", "bias")
    }


def _swap_halves(name: str, tensor: Tensor) -> Tensor:
    return tensor.roll(len(tensor) // 2, 0) if name.startswith(_SWAPPED) else tensor


class _Unfused:
    """The original's tensors under our names, read one at a time. One that has no place keeps its name."""

    def __init__(self, source: WeightSource, model: HunyuanModel) -> None:
        self._source, known = source, _tensors(model)
        self._places: dict[str, tuple[str, slice]] = {}
        for theirs, meta in source.meta_tensors.items():
            ours = known.get(theirs, [theirs])
            rows = [rows_of(name.rpartition(".")[0], model) for name in ours]
            if len(ours) == 1 or len(meta) != sum(rows):
                # A fused tensor of another size is left whole, so that the caller reports its shape.
                self._places[ours[0]] = theirs, slice(None)
            else:
                self._places |= {
                    name: (theirs, slice(sum(rows[:n]), sum(rows[: n + 1]))) for n, name in enumerate(ours)
                }
        self.meta_tensors = {
            name: _rows(source.meta_tensors[theirs], rows) for name, (theirs, rows) in self._places.items()
        }

    def fill(self, targets: Shards) -> None:
        by_tensor: dict[str, list[str]] = {}
        for name in targets:
            by_tensor.setdefault(self._places[name][0], []).append(name)
        for theirs, names in by_tensor.items():
            whole = _swap_halves(
                theirs, read_tensors(self._source, {theirs: self._source.meta_tensors[theirs]})[theirs]
            )
            for name in names:
                targets[name].copy_from(Shard.whole(_rows(whole, self._places[name][1])))


def _rows(tensor: Tensor, rows: slice) -> Tensor:
    return tensor[rows] if tensor.ndim else tensor


def read_checkpoint(file: WeightSource, model: HunyuanModel) -> WeightSource:
    """A file in another layout comes back as it is."""
    weights = state_dict_in(file, "module", [])
    return _Unfused(weights, model) if "img_in.proj.weight" in weights.meta_tensors else file


def write_checkpoint(weights: WeightSource, model: HunyuanModel, out: Location) -> None:
    tensors = {}
    for theirs, ours in _tensors(model).items():
        if ours[0] in weights.meta_tensors:
            parts = read_tensors(weights, {name: weights.meta_tensors[name] for name in ours})
            tensors[theirs] = _swap_halves(theirs, torch.cat([*parts.values()]))
    write_pickled({"module": tensors}, out / FILE)
