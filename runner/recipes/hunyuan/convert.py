"""Imports and exports HunyuanVideo weights: adapters in other tools' layouts, and the original's checkpoint."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from runner.hub.adapter_reading import read_adapter_for, swap_halves
from runner.hub.adapter_writing import (
    DIFFUSERS_FILE,
    FusedWeights,
    comfyui_tensors,
    kohya_dtype,
    kohya_tensors,
    peft_tensors,
    scaled_adapters_in,
    write_tensors,
)
from runner.hub.serialization import write_pickled, write_streamed
from runner.hub.weights import state_dict_in
from runner.plugin import Location, Lora, Shard, Shards, UserError, WeightSource, read_tensors
from runner.recipes.hunyuan.adapter_names import COMFYUI, COMFYUI_MODULES, ORIGINAL, all_layers, original_layer
from runner.recipes.hunyuan.config import HunyuanModel

FILE = "mp_rank_00_model_states.pt"
KOHYA_FILE = "pytorch_lora_kohaya_weights.safetensors"
_KOHYA_PREFIX, _DIFFUSERS_PREFIX = "Hunyuan_video_I2V_lora_", "transformer."


def import_adapter(weights: WeightSource, model: HunyuanModel) -> WeightSource | None:
    """Return a file's adapters under our names, or None if it holds none."""
    namings, prefixes = (COMFYUI_MODULES, COMFYUI, ORIGINAL), (_DIFFUSERS_PREFIX, _KOHYA_PREFIX)
    adapters = read_adapter_for(weights, model.build, namings, prefixes)
    return None if adapters is None else read_checkpoint(adapters, model)


def write_diffusers(weights: WeightSource, model: HunyuanModel, lora: Lora, out: Location) -> None:
    """Write the adapters as a file for diffusers' `load_lora_weights`."""
    if lora.method == "lokr":
        raise UserError("diffusers' HunyuanVideo pipelines cannot load LoKr. Use --format peft.")
    tensors = peft_tensors(scaled_adapters_in(weights, lora.scale), _DIFFUSERS_PREFIX)
    write_tensors(tensors, {"format": "pt"}, out / DIFFUSERS_FILE)


def write_kohya(weights: WeightSource, model: HunyuanModel, lora: Lora, out: Location) -> None:
    """Write the LoRA in the original's "kohya" layout, with one adapter for each fused layer."""
    if lora.method != "lora":
        raise UserError(f'The original\'s sampler cannot load a "{lora.method}" adapter. Use --format original.')
    adapters = scaled_adapters_in(weights, lora.scale)
    if unsupported := [layer for layer in adapters if not original_layer(layer)]:
        raise UserError(f'The kohya layout cannot store the adapter of {unsupported[0]}. Use "diffusers".')
    tensors = kohya_tensors(adapters, ORIGINAL, partial(rows_of, model=model), _KOHYA_PREFIX, kohya_dtype(weights))
    write_tensors(tensors, None, out / KOHYA_FILE)


def write_comfyui(weights: WeightSource, model: HunyuanModel, lora: Lora | None, out: Location) -> None:
    """Write a file for ComfyUI: the adapters of `lora` for its LoRA loader, or else the whole transformer."""
    if lora is None:
        write_streamed(FusedWeights(weights, ORIGINAL), {"format": "pt"}, out)
        return
    adapters = scaled_adapters_in(weights, lora.scale)
    if lora.method == "lokr" and any(len(parts) > 1 for parts in COMFYUI.layers(adapters).values()):
        raise UserError(
            "ComfyUI fuses q, k and v, and their LoKr adapters cannot be fused. Use --format original, which writes "
            "the whole transformer with the adapters merged."
        )
    write_tensors(comfyui_tensors(adapters, COMFYUI, partial(rows_of, model=model)), {"format": "pt"}, out)


def rows_of(layer: str, model: HunyuanModel) -> int:
    """Return how many output rows of the original's fused layer belong to this layer of ours."""
    return model.heads * model.head_size * (4 if layer.endswith("proj_mlp") else 1)


def _tensor_map(model: HunyuanModel) -> dict[str, list[str]]:
    """Map each of the original's tensors to those of ours that it fuses, in the order of its rows."""
    return {
        f"{theirs}.{leaf}": [f"{layer}.{leaf}" for layer in ours]
        for theirs, ours in all_layers(model.blocks, model.single_blocks, model.refiner_blocks).items()
        for leaf in ("weight", "bias")
    }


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
            fused = read_tensors(self._source, {theirs: self._source.meta_tensors[theirs]})[theirs]
            if names[0].rpartition(".")[0] in ORIGINAL.swapped and theirs != names[0]:
                fused = swap_halves(fused)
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
    fused = FusedWeights(weights, ORIGINAL)
    in_order = {name: fused.meta_tensors[name] for name in _tensor_map(model) if name in fused.meta_tensors}
    write_pickled({"module": read_tensors(fused, in_order)}, out / FILE)
