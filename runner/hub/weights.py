"""`WeightSource`, a state dict that is read lazily, and wrappers that chain, rename, cast and merge sources.

A source lists its tensors' names and shapes up front, and copies values only on request. Each rank can therefore load
just its own shards of a model that would not fit in its memory.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from runner.distributed.shards import Shard, Shards
from runner.errors import UserError, listing
from runner.hub.lora import adapters_by_layer, is_adapter, matches, merge_into

BATCH_BYTES = 256 << 20
"""How many bytes of tensors to hold in memory at a time when converting or writing weights."""
_WRAPPER_PREFIXES = re.compile(r"^(?:module\.|_orig_mod\.)+")


class WeightSource(Protocol):
    """Named tensors that are read on demand. Use `read_tensors` to get them as ordinary tensors."""

    @property
    def meta_tensors(self) -> Mapping[str, Tensor]:
        """A meta tensor for each name, which gives its shape and the dtype to read it in."""

    def fill(self, targets: Shards) -> None:
        """Copy each named tensor into its target, in place, converting it to the target's dtype.

        A target is a `Shard`: the whole tensor, or one rank's contiguous range of the flattened tensor. Every name must
        be in `meta_tensors`.
        """


def read_tensors(source: WeightSource, meta_tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors named in `meta_tensors` as full CPU tensors, in those meta tensors' dtypes.

    `read_tensors(source, source.meta_tensors)` returns the whole state dict.
    """
    tensors = {key: torch.empty_like(meta, device="cpu") for key, meta in meta_tensors.items()}
    source.fill({key: Shard.whole(tensor) for key, tensor in tensors.items()})
    return tensors


def batches(meta_tensors: Mapping[str, Tensor], limit: int) -> Iterator[dict[str, Tensor]]:
    """Yield `meta_tensors` in order, in groups of at most `limit` bytes.

    A tensor that is larger than the limit forms a group of its own.
    """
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
    """A `WeightSource` that combines several. Each tensor comes from the first source that has it."""

    def __init__(self, *sources: WeightSource) -> None:
        self._sources = sources
        self.meta_tensors = {key: meta for source in reversed(sources) for key, meta in source.meta_tensors.items()}

    def fill(self, targets: Shards) -> None:
        """Fill each target from the first source that has its name."""
        remaining = dict(targets)
        for source in self._sources:
            source.fill({key: remaining.pop(key) for key in targets if key in remaining and key in source.meta_tensors})
        assert not remaining, f"No source has {next(iter(remaining))}."


class InMemoryWeights:
    """A `WeightSource` for a state dict that is already loaded. `meta_tensors` has torch's default dtype throughout."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.meta_tensors = {key: torch.empty(tensor.shape, device="meta") for key, tensor in tensors.items()}

    def fill(self, targets: Shards) -> None:
        """Copy each named tensor into its target shard."""
        for key, target in targets.items():
            target.copy_from(Shard.whole(self._tensors[key]))


class RenamedWeights:
    """A `WeightSource` that exposes another source's tensors under new names.

    `names` maps each new name to the name in `source`. Tensors that it does not list are dropped, and several new names
    may refer to the same tensor, as with tied weights.
    """

    def __init__(self, source: WeightSource, names: Mapping[str, str]) -> None:
        self._source, self._names = source, names
        self.meta_tensors = {key: source.meta_tensors[source_key] for key, source_key in names.items()}

    def fill(self, targets: Shards) -> None:
        """Fill each target from the wrapped source, in several passes if targets share a source tensor."""
        remaining = dict(targets)
        while remaining:
            distinct = {self._names[key]: key for key in remaining}
            self._source.fill({source_key: remaining.pop(key) for source_key, key in distinct.items()})


class CastWeights:
    """A `WeightSource` that presents another source's floating-point tensors in `dtype`."""

    def __init__(self, source: WeightSource, dtype: torch.dtype) -> None:
        self._source, self.dtype = source, dtype
        self.meta_tensors = {
            key: meta.to(dtype) if meta.is_floating_point() else meta for key, meta in source.meta_tensors.items()
        }

    def fill(self, targets: Shards) -> None:
        """Fill each target with the cast values. Raise `UserError` if a value overflows fp16."""
        for batch in batches({key: self._source.meta_tensors[key] for key in targets}, BATCH_BYTES):
            for key, tensor in read_tensors(self._source, batch).items():
                require_in_range(key, tensor, self.meta_tensors[key].dtype)
                targets[key].copy_from(Shard.whole(tensor))


def require_in_range(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    """Raise `UserError` if `dtype` is fp16 and casting `tensor` to it would turn a finite value into infinity."""
    if dtype == torch.float16 and (tensor.to(dtype).isinf() & tensor.isfinite()).any():
        raise UserError(f"{name} has values beyond the range of fp16. Use --dtype bf16.")


def state_dict_in(source: WeightSource, place: str, ignored: Iterable[str]) -> WeightSource:
    """Return the model's state dict within another tool's checkpoint, as a `WeightSource`.

    `place` is the key that the state dict is nested under, such as "state_dict" or "trainer/model". If no tensor is
    under it, all of `source` is used. The "module." and "_orig_mod." prefixes that DDP and `torch.compile` add are
    removed, and tensors whose names then match a glob pattern in `ignored` are dropped.
    """
    inner = {key.removeprefix(f"{place}/"): key for key in source.meta_tensors if key.startswith(f"{place}/")}
    names = {
        _WRAPPER_PREFIXES.sub("", name): key for name, key in (inner or {k: k for k in source.meta_tensors}).items()
    }
    return RenamedWeights(source, {name: key for name, key in names.items() if not matches(name, ignored)})


class MergedLora:
    """A `WeightSource` with another source's adapters merged into the base weights. A LoRA gives W + scale * B @ A.

    `scale` is the adapters' alpha / rank. The adapters' own tensors are not listed.
    """

    def __init__(self, source: WeightSource, scale: float) -> None:
        self._source, self._scale = source, scale
        self.meta_tensors = {key: meta for key, meta in source.meta_tensors.items() if not is_adapter(key)}
        self._layers = {f"{layer}.weight": parts for layer, parts in adapters_by_layer(source.meta_tensors).items()}

    def fill(self, targets: Shards) -> None:
        """Fill each target, merging the adapter into the weights that have one."""
        self._source.fill({key: shard for key, shard in targets.items() if key not in self._layers})
        for batch in batches({key: self.meta_tensors[key] for key in targets if key in self._layers}, BATCH_BYTES):
            layers = {key: key.removesuffix(".weight") for key in batch}
            factors = {n + suffix: meta for key, n in layers.items() for suffix, meta in self._layers[key].items()}
            tensors = read_tensors(self._source, batch | factors)
            for key, layer in layers.items():
                merge_into(tensors[key], {suffix: tensors[layer + suffix] for suffix in self._layers[key]}, self._scale)
                targets[key].copy_from(Shard.whole(tensors[key]))


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
"""The torch dtype for each name that manifests use."""


class Allowances(Protocol):
    """Glob patterns of the tensors that may be in only the model or only the weights, as set in `[init]`."""

    @property
    def allow_missing(self) -> list[str]:
        """Patterns of the model's tensors that the weights may lack."""

    @property
    def allow_unused(self) -> list[str]:
        """Patterns of the weights' tensors that the model may lack."""


def mismatches(own: Mapping[str, Tensor], given: Mapping[str, Tensor], init: Allowances | None = None) -> str:
    """Compare a model's tensors (`own`) with the weights to load (`given`), by name and shape.

    Return a printable list of the shape mismatches, missing tensors and unexpected tensors, or "" if the weights can be
    loaded. LoRA adapters may always be missing, and `init` allows further exceptions.
    """
    allow_missing, allow_unused = (init.allow_missing, init.allow_unused) if init else ([], [])
    missing_hint, unused_hint = (f" (see init.allow_{key})" if init else "" for key in ("missing", "unused"))
    shared = [key for key in own if key in given]
    reshaped = [
        f"{key} is {list(given[key].shape)} in the weights and {list(own[key].shape)} in the model"
        for key in shared
        if given[key].shape != own[key].shape
    ]
    missing = [
        f"{key} is missing from the weights{missing_hint}"
        for key in own
        if key not in given and not is_adapter(key) and not matches(key, allow_missing)
    ]
    unexpected = [
        f"{key} is not in the model{unused_hint}" for key in given if key not in own and not matches(key, allow_unused)
    ]
    disjoint = [] if shared else ["the weights and the model have no tensor name in common"]
    # Some of each kind, so that a renamed layer shows under both of its names.
    return "\n".join(listing(problems, 10) for problems in (reshaped, missing, unexpected, disjoint) if problems)


def meta_tensor(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a tensor on the meta device, which has a shape and a dtype but no data."""
    return torch.empty(shape, dtype=dtype, device="meta")
