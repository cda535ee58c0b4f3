"""Writes a run's adapters for diffusers, ComfyUI and kohya's tools, and whole networks under the original's names.

None of these is given our alpha, so the scale alpha / rank is multiplied into B, or into LoKr's w1.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import safetensors.torch
import torch
from torch import Tensor

from runner.distributed.shards import Shard, Shards
from runner.errors import UserError
from runner.hub.adapter_names import Naming, flattened
from runner.hub.adapter_reading import Adapter, swap_halves
from runner.hub.lora import DORA_MAGNITUDE, LOKR_W1, LORA_A, LORA_B, adapters_by_layer, is_adapter
from runner.hub.weights import CastWeights, WeightSource, meta_tensor, read_tensors, require_in_range
from runner.storage import Location

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"

Adapters = dict[str, Adapter]
"""Each layer's tensors, by the layer's name and then by suffix."""


def scaled_adapters_in(weights: WeightSource, scale: float) -> Adapters:
    """Return the adapters with `scale` multiplied in. That is done in float32, before the cast to their own dtypes."""
    metas = {key: meta for key, meta in weights.meta_tensors.items() if is_adapter(key)}
    tensors = read_tensors(weights, {key: meta.float() for key, meta in metas.items()})
    for key, tensor in tensors.items():
        require_in_range(key, tensor.mul_(scale) if key.endswith((LORA_B, LOKR_W1)) else tensor, metas[key].dtype)
    return adapters_by_layer({key: tensor.to(metas[key].dtype) for key, tensor in tensors.items()})


def peft_tensors(adapters: Adapters, prefix: str) -> dict[str, Tensor]:
    """Name the tensors as peft saves them, after `prefix`."""
    return {
        prefix + layer + (suffix.removesuffix(".weight") if suffix == DORA_MAGNITUDE else suffix): tensor
        for layer, adapter in adapters.items()
        for suffix, tensor in adapter.items()
    }


def comfyui_tensors(
    adapters: Adapters, naming: Naming, rows_of: Callable[[str], int] | None = None
) -> dict[str, Tensor]:
    """Name LoRA or LoKr tensors as ComfyUI's LoRA loader maps them, given its names for the network.

    With `rows_of`, which gives a layer's output size, the parts of a fused layer are fused. Without it they keep
    diffusers' names, which ComfyUI maps to slices of that layer for some models.
    """
    tensors: dict[str, Tensor] = {}
    for theirs, parts in naming.layers(adapters).items():
        if len(parts) > 1 and rows_of is None:
            tensors |= peft_tensors({part: adapters[part] for part in parts if part in adapters}, "transformer.")
        else:
            tensors |= peft_tensors({theirs: _their_adapter(adapters, parts, naming, rows_of)}, "diffusion_model.")
    return tensors


def kohya_tensors(
    adapters: Adapters, naming: Naming, rows_of: Callable[[str], int], prefix: str, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Name a LoRA's tensors as kohya's trainers do, with each alpha equal to its layer's rank."""
    tensors = {}
    for theirs, parts in naming.layers(adapters).items():
        adapter, stem = _their_adapter(adapters, parts, naming, rows_of), prefix + flattened(theirs)
        rank = len(adapter[LORA_A])
        tensors[f"{stem}.lora_down.weight"] = adapter[LORA_A].to(dtype)
        tensors[f"{stem}.lora_up.weight"] = adapter[LORA_B].to(dtype)
        # bfloat16 would round a rank such as 257.
        tensors[f"{stem}.alpha"] = torch.tensor(rank, dtype=dtype if rank <= 256 else torch.float32)
    return tensors


def kohya_dtype(weights: WeightSource) -> torch.dtype:
    """Return the dtype of `--dtype`, or else bfloat16."""
    return weights.dtype if isinstance(weights, CastWeights) else torch.bfloat16


def write_tensors(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None, out: Location) -> None:
    """Write one safetensors file."""
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    out.write(safetensors.torch.save(copies, metadata), durable=True)


def _their_adapter(
    adapters: Adapters, parts: Sequence[str], naming: Naming, rows_of: Callable[[str], int] | None
) -> Adapter:
    """Return the adapter of their layer, which consists of our `parts`."""
    if len(parts) > 1:
        assert rows_of is not None
        return _fused(adapters, {part: rows_of(part) for part in parts})
    adapter = adapters[parts[0]]
    if parts[0] not in naming.swapped:
        return adapter
    suffix = LORA_B if LORA_B in adapter else LOKR_W1
    if len(adapter[suffix]) % 2:
        raise UserError(
            f"This format swaps the halves of {parts[0]}, which its LoKr factors do not allow. Use --format peft."
        )
    return adapter | {suffix: swap_halves(adapter[suffix])}


def _fused(adapters: Adapters, rows: Mapping[str, int]) -> Adapter:
    """Return one LoRA for a fused layer, given its parts' output sizes. B is zero for a part that has no adapter.

    Parts that share their A keep the rank. Otherwise the A matrices are concatenated, and B is block-diagonal.
    """
    downs = [adapters[part][LORA_A] for part in rows if part in adapters]
    is_shared = all(torch.equal(down, downs[0]) for down in downs)
    ups = [
        adapters[part][LORA_B] if part in adapters else downs[0].new_zeros(size, len(downs[0]) if is_shared else 0)
        for part, size in rows.items()
    ]
    if is_shared:
        return {LORA_A: downs[0], LORA_B: torch.cat(ups)}
    return {LORA_A: torch.cat(downs), LORA_B: torch.block_diag(*ups)}


class FusedWeights:
    """A `WeightSource` with a whole network under another codebase's names, after `prefix`, and its layers fused."""

    def __init__(self, source: WeightSource, naming: Naming, prefix: str = "") -> None:
        self._source, self._swapped = source, naming.swapped
        self._parts = {prefix + theirs: parts for theirs, parts in naming.tensors(source.meta_tensors).items()}
        self.meta_tensors = {}
        for name, parts in self._parts.items():
            first, *rest = (source.meta_tensors[part] for part in parts)
            shape = (len(first) + sum(map(len, rest)), *first.shape[1:]) if rest else first.shape
            self.meta_tensors[name] = meta_tensor(
                (first.numel(),) if name.endswith(naming.vectors) else shape, first.dtype
            )

    def fill(self, targets: Shards) -> None:
        """Fill the targets, reading the parts of one at a time."""
        for name, target in targets.items():
            parts = self._parts[name]
            first, *rest = read_tensors(self._source, {p: self._source.meta_tensors[p] for p in parts}).values()
            tensor = torch.cat([first, *rest]) if rest else first
            if parts[0].rpartition(".")[0] in self._swapped:
                tensor = swap_halves(tensor)
            target.copy_from(Shard.whole(tensor.view(self.meta_tensors[name].shape)))
