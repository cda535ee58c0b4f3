"""A source has tensors by name, and copies from them whatever pieces a rank asks for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from runner.distributed.shards import Shard, Shards
from runner.errors import UserError, listing
from runner.hub.lora import LORA_A, LORA_B, is_adapter, matches

BATCH_BYTES = 256 << 20
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+")


class WeightSource(Protocol):
    @property
    def meta_tensors(self) -> Mapping[str, Tensor]:
        """Shapes and types, on the meta device."""

    def fill(self, targets: Shards) -> None: ...


def read_tensors(source: WeightSource, meta_tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = {key: torch.empty_like(meta, device="cpu") for key, meta in meta_tensors.items()}
    source.fill({key: Shard.whole(tensor) for key, tensor in tensors.items()})
    return tensors


def batches(meta_tensors: Mapping[str, Tensor], limit: int) -> Iterator[dict[str, Tensor]]:
    """In order. Only a single tensor makes a batch larger than the limit."""
    batch: dict[str, Tensor] = {}
    size = 0
    for key, meta in meta_tensors.items():
        if batch and size + meta.nbytes > limit:
            yield batch
            batch, size = {}, 0
        batch[key], size = meta, size + meta.nbytes
    if batch:
        yield batch


class ChainedWeights:
    """Each tensor comes from the first source that has it."""

    def __init__(self, *sources: WeightSource) -> None:
        self._sources = sources
        self.meta_tensors = {key: meta for source in reversed(sources) for key, meta in source.meta_tensors.items()}

    def fill(self, targets: Shards) -> None:
        left = dict(targets)
        for source in self._sources:
            source.fill({key: left.pop(key) for key in targets if key in left and key in source.meta_tensors})
        assert not left, f"No source has {next(iter(left))}."


class InMemoryWeights:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.meta_tensors = {key: torch.empty(tensor.shape, device="meta") for key, tensor in tensors.items()}

    def fill(self, targets: Shards) -> None:
        for key, target in targets.items():
            target.copy_from(Shard.whole(self._tensors[key]))


class RenamedWeights:
    """`names` has, for each tensor of this source, its name in the other. Several may be the same tensor."""

    def __init__(self, source: WeightSource, names: Mapping[str, str]) -> None:
        self._source, self._names = source, names
        self.meta_tensors = {key: source.meta_tensors[theirs] for key, theirs in names.items()}

    def fill(self, targets: Shards) -> None:
        left = dict(targets)
        while left:
            distinct = {self._names[key]: key for key in left}
            self._source.fill({theirs: left.pop(key) for theirs, key in distinct.items()})


class CastWeights:
    """A source whose floating-point tensors are to be read in another dtype."""

    def __init__(self, source: WeightSource, dtype: torch.dtype) -> None:
        self._source, self.dtype = source, dtype
        self.meta_tensors = {key: o.to(dtype) if o.is_floating_point() else o for key, o in source.meta_tensors.items()}

    def fill(self, targets: Shards) -> None:
        for batch in batches({key: self._source.meta_tensors[key] for key in targets}, BATCH_BYTES):
            for key, tensor in read_tensors(self._source, batch).items():
                require_in_range(key, tensor, self.meta_tensors[key].dtype)
                targets[key].copy_from(Shard.whole(tensor))


def require_in_range(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if dtype == torch.float16 and (tensor.to(dtype).isinf() & tensor.isfinite()).any():
        raise UserError(f"{name} has values beyond the range of fp16. Use --dtype bf16.")


def state_dict_in(source: WeightSource, place: str, ignored: Iterable[str]) -> WeightSource:
    """Another tool's tensors: those under `place` if there are any, without the ignored patterns.

    The prefixes that DDP and torch.compile put before the names are removed.
    """
    inner = {key.removeprefix(f"{place}/"): key for key in source.meta_tensors if key.startswith(f"{place}/")}
    names = {_WRAPPERS.sub("", name): key for name, key in (inner or {k: k for k in source.meta_tensors}).items()}
    return RenamedWeights(source, {name: key for name, key in names.items() if not matches(name, ignored)})


class MergedLora:
    """A source's LoRA adapters, added into the weights that they adapt."""

    def __init__(self, source: WeightSource, scale: float) -> None:
        self._source, self._scale = source, scale
        self.meta_tensors = {key: meta for key, meta in source.meta_tensors.items() if not is_adapter(key)}
        self._layers = {f"{key.removesuffix(LORA_B)}.weight" for key in source.meta_tensors if key.endswith(LORA_B)}

    def fill(self, targets: Shards) -> None:
        self._source.fill({key: shard for key, shard in targets.items() if key not in self._layers})
        for batch in batches({key: self.meta_tensors[key] for key in targets if key in self._layers}, BATCH_BYTES):
            layers = {key: key.removesuffix(".weight") for key in batch}
            factors = {
                n + part: self._source.meta_tensors[n + part] for n in layers.values() for part in (LORA_A, LORA_B)
            }
            whole = read_tensors(self._source, batch | factors)
            for key, layer in layers.items():
                merged = whole[key].addmm_(whole[layer + LORA_B], whole[layer + LORA_A], alpha=self._scale)
                targets[key].copy_from(Shard.whole(merged))


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Allowances(Protocol):
    """Patterns of the tensors that only one side may have, as `[init]` gives them."""

    @property
    def allow_missing(self) -> list[str]: ...

    @property
    def allow_unused(self) -> list[str]: ...


def mismatches(own: Mapping[str, Tensor], given: Mapping[str, Tensor], init: Allowances | None = None) -> str:
    """A list of them, or nothing. Adapters may always be missing."""
    may_lack, may_have = (init.allow_missing, init.allow_unused) if init else ([], [])
    lacking, having = (f" (see init.allow_{key})" if init else "" for key in ("missing", "unused"))
    shared = [key for key in own if key in given]
    mistakes = [
        *(
            f"{key} is {list(given[key].shape)} there and {list(own[key].shape)} here"
            for key in shared
            if given[key].shape != own[key].shape
        ),
        *(
            f"{key} is missing there{lacking}"
            for key in own
            if key not in given and not is_adapter(key) and not matches(key, may_lack)
        ),
        *(f"{key} has no place here{having}" for key in given if key not in own and not matches(key, may_have)),
        *([] if shared else ["no tensor has the same name in both"]),
    ]
    return listing(mistakes, 20) if mistakes else ""


def meta_tensor(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
