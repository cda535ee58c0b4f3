"""The whole transformer in the original's layout, in and out: mp_rank_00_model_states.pt.

Beside other names, it fuses the attention projections, and its last modulation has the shift before the scale.
"""

from __future__ import annotations

import torch
from torch import Tensor

from runner.parallel.pieces import Piece, Pieces
from runner.recipes.hunyuan.adapter_files import rows_of
from runner.recipes.hunyuan.adapter_names import NOT_ADAPTED, all_adapters, all_layers
from runner.recipes.hunyuan.specs import HunyuanModel
from runner.storage import Location
from runner.train.weights.serializing import write_pickled
from runner.train.weights.sources import Source, read_whole, state_dict_in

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

    def __init__(self, source: Source, model: HunyuanModel) -> None:
        self._source, known = source, _tensors(model)
        self._places: dict[str, tuple[str, slice]] = {}
        for theirs, outline in source.outlines.items():
            ours = known.get(theirs, [theirs])
            rows = [rows_of(name.rpartition(".")[0], model) for name in ours]
            if len(ours) == 1 or len(outline) != sum(rows):
                # A fused tensor of another size is left whole, so that the caller reports its shape.
                self._places[ours[0]] = theirs, slice(None)
            else:
                self._places |= {
                    name: (theirs, slice(sum(rows[:n]), sum(rows[: n + 1]))) for n, name in enumerate(ours)
                }
        self.outlines = {name: _rows(source.outlines[theirs], rows) for name, (theirs, rows) in self._places.items()}

    def fill(self, targets: Pieces) -> None:
        by_tensor: dict[str, list[str]] = {}
        for name in targets:
            by_tensor.setdefault(self._places[name][0], []).append(name)
        for theirs, names in by_tensor.items():
            whole = _swap_halves(theirs, read_whole(self._source, {theirs: self._source.outlines[theirs]})[theirs])
            for name in names:
                targets[name].take(Piece.whole(_rows(whole, self._places[name][1])))


def _rows(tensor: Tensor, rows: slice) -> Tensor:
    return tensor[rows] if tensor.ndim else tensor


def read_checkpoint(file: Source, model: HunyuanModel) -> Source:
    """A file in another layout comes back as it is."""
    weights = state_dict_in(file, "module", [])
    return _Unfused(weights, model) if "img_in.proj.weight" in weights.outlines else file


def write_checkpoint(weights: Source, model: HunyuanModel, out: Location) -> None:
    tensors = {}
    for theirs, ours in _tensors(model).items():
        if ours[0] in weights.outlines:
            parts = read_whole(weights, {name: weights.outlines[name] for name in ours})
            tensors[theirs] = _swap_halves(theirs, torch.cat([*parts.values()]))
    write_pickled({"module": tensors}, out / FILE)
