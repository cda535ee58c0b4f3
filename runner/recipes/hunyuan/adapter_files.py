"""A LoRA in the original's "kohya" layout and in diffusers'.

Neither of their samplers is told our alpha, so alpha / rank goes into B on the way out, and comes off on the way in.
"""

from __future__ import annotations

import safetensors.torch
import torch
from torch import Tensor

from runner.errors import UserError, listing
from runner.manifest.schema import Lora
from runner.recipes.hunyuan.adapter_names import all_adapters, original_layer
from runner.recipes.hunyuan.specs import HunyuanModel
from runner.storage import Location
from runner.train.networks.adapters import DOWN, UP, is_adapter
from runner.train.weights.file import metadata_table
from runner.train.weights.sources import Cast, InMemory, Source, read_whole, require_in_range

KOHYA_FILE = "pytorch_lora_kohaya_weights.safetensors"
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
_KOHYA, _DIFFUSERS = "Hunyuan_video_I2V_lora_", "transformer."

Tensors = dict[str, Tensor]


def write_diffusers(weights: Source, model: HunyuanModel, lora: Lora, out: Location) -> None:
    tensors = {_DIFFUSERS + key: tensor for key, tensor in _scaled(weights, lora).items()}
    (out / DIFFUSERS_FILE).write(safetensors.torch.save(tensors, {"format": "pt"}), durable=True)


def write_kohya(weights: Source, model: HunyuanModel, lora: Lora, out: Location) -> None:
    dtype = weights.dtype if isinstance(weights, Cast) else torch.bfloat16
    tensors = _scaled(weights, lora)
    found: dict[str, torch.Tensor] = {}
    if stray := [
        key.removesuffix(UP) for key in tensors if key.endswith(UP) and not original_layer(key.removesuffix(UP))
    ]:
        raise UserError(f'The kohya layout has no place for the adapter of {stray[0]}. Use "diffusers".')
    for stem, layers in _stems(model).items():
        if downs := [tensors[layer + DOWN] for layer in layers if layer + DOWN in tensors]:
            ups = [tensors.get(layer + UP, torch.zeros(rows_of(layer, model), lora.rank)) for layer in layers]
            parts = {"lora_down.weight": downs[0], "lora_up.weight": torch.cat(ups), "alpha": torch.tensor(lora.rank)}
            # bfloat16 would round a rank such as 257.
            exact = dtype if lora.rank <= 256 else torch.float32
            found |= {f"{stem}.{k}": t.to(exact if k == "alpha" else dtype) for k, t in parts.items()}
    (out / KOHYA_FILE).write(safetensors.torch.save(found), durable=True)


def read_adapter(weights: Source, model: HunyuanModel, lora: Lora | None) -> Source:
    """A file that is no adapter comes back as it is. So does a tensor that has no place, for the caller to refuse."""
    if not any(key.startswith(_KOHYA) or is_adapter(key) for key in weights.outlines):
        return weights
    if lora is None:
        raise UserError("the file holds a LoRA, but there is no [lora] table. Add one, with the file's rank.")
    tensors = read_whole(weights, weights.outlines)
    tensors = {key.removeprefix(_DIFFUSERS): tensor for key, tensor in _from_kohya(tensors, model).items()}
    shared: Tensors = {}
    mistakes = []
    for layer in sorted({key.rpartition(".lora_")[0] for key in tensors if is_adapter(key)}):
        if layer + DOWN not in tensors or layer + UP not in tensors:
            mistakes.append(f"{layer} has only one of its two factors")
            continue
        down = tensors[layer + DOWN]
        if down.ndim != 2 or tensors.get(f"{layer}.alpha", torch.ones(())).numel() != 1:
            mistakes.append(f"{layer} has an A that is no matrix, or an alpha that is not one number")
            continue
        if len(down) != lora.rank:
            raise UserError(f"the file's adapters have the rank {len(down)}, but lora.rank is {lora.rank}.")
        if not torch.equal(shared.setdefault(original_layer(layer) or layer, down), down):
            mistakes.append(f"{layer} has an A of its own, but here all of {original_layer(layer)} shares one")
        alpha = float(tensors.pop(f"{layer}.alpha", _stated_alpha(weights) or lora.rank))
        tensors[layer + UP] = tensors[layer + UP] * (alpha / lora.rank / lora.scale)
    if mistakes:
        raise UserError(f"the file's adapters do not fit:\n{listing(mistakes, 10)}")
    return InMemory(tensors)


def _stated_alpha(weights: Source) -> float | None:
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
            shared = {DOWN: tensors.pop(down), **({".alpha": tensors.pop(alpha)} if alpha in tensors else {})}
            ups = tensors.pop(up).split(rows) if len(layers) > 1 else [tensors.pop(up)]
            for layer, own in zip(layers, ups, strict=True):
                tensors |= {layer + ending: tensor for ending, tensor in (shared | {UP: own}).items()}
    return tensors


def _scaled(weights: Source, lora: Lora) -> Tensors:
    """In the source's dtypes, rounded only once."""
    tensors = read_whole(weights, {key: outline.float() for key, outline in weights.outlines.items()})
    for key, tensor in tensors.items():
        require_in_range(key, tensor.mul_(lora.scale) if key.endswith(UP) else tensor, weights.outlines[key].dtype)
    return {key: tensor.to(weights.outlines[key].dtype) for key, tensor in tensors.items()}


def _stems(model: HunyuanModel) -> dict[str, list[str]]:
    adapters = all_adapters(model.blocks, model.single_blocks, model.refiner_blocks)
    return {_KOHYA + name.replace(".", "_"): layers for name, layers in adapters.items()}


def rows_of(layer: str, model: HunyuanModel) -> int:
    """Of a part of a fused layer."""
    return model.heads * model.head_size * (4 if layer.endswith("proj_mlp") else 1)
