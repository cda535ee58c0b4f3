"""A source has tensors by name, and copies from them whatever pieces a rank asks for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from runner.errors import UserError
from runner.manifest.kinds import MAIN, ModelSpec
from runner.parallel.pieces import Piece, Pieces
from runner.train.networks.adapters import DOWN, UP, is_adapter, matches

BATCH_BYTES = 256 << 20
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+")


class Source(Protocol):
    @property
    def outlines(self) -> Mapping[str, Tensor]:
        """Shapes and types, on the meta device."""

    def fill(self, targets: Pieces) -> None: ...


def read_whole(source: Source, outlines: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = {key: torch.empty_like(outline, device="cpu") for key, outline in outlines.items()}
    source.fill({key: Piece.whole(tensor) for key, tensor in tensors.items()})
    return tensors


def batches(outlines: Mapping[str, Tensor], limit: int) -> Iterator[dict[str, Tensor]]:
    """In order. Only a single tensor makes a batch larger than the limit."""
    batch: dict[str, Tensor] = {}
    size = 0
    for key, outline in outlines.items():
        if batch and size + outline.nbytes > limit:
            yield batch
            batch, size = {}, 0
        batch[key], size = outline, size + outline.nbytes
    if batch:
        yield batch


class Layered:
    """Each tensor comes from the first source that has it."""

    def __init__(self, *sources: Source) -> None:
        self._sources = sources
        self.outlines = {key: outline for source in reversed(sources) for key, outline in source.outlines.items()}

    def fill(self, targets: Pieces) -> None:
        left = dict(targets)
        for source in self._sources:
            source.fill({key: left.pop(key) for key in targets if key in left and key in source.outlines})
        assert not left, f"No source has {next(iter(left))}."


class InMemory:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.outlines = {key: torch.empty(tensor.shape, device="meta") for key, tensor in tensors.items()}

    def fill(self, targets: Pieces) -> None:
        for key, target in targets.items():
            target.take(Piece.whole(self._tensors[key]))


class Renamed:
    """`names` has, for each tensor of this source, its name in the other. Several may be the same tensor."""

    def __init__(self, source: Source, names: Mapping[str, str]) -> None:
        self._source, self._names = source, names
        self.outlines = {key: source.outlines[theirs] for key, theirs in names.items()}

    def fill(self, targets: Pieces) -> None:
        left = dict(targets)
        while left:
            distinct = {self._names[key]: key for key in left}
            self._source.fill({theirs: left.pop(key) for theirs, key in distinct.items()})


class Cast:
    """A source whose floating-point tensors are to be read in another dtype."""

    def __init__(self, source: Source, dtype: torch.dtype) -> None:
        self._source, self.dtype = source, dtype
        self.outlines = {key: o.to(dtype) if o.is_floating_point() else o for key, o in source.outlines.items()}

    def fill(self, targets: Pieces) -> None:
        for batch in batches({key: self._source.outlines[key] for key in targets}, BATCH_BYTES):
            for key, tensor in read_whole(self._source, batch).items():
                require_in_range(key, tensor, self.outlines[key].dtype)
                targets[key].take(Piece.whole(tensor))


def require_in_range(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if dtype == torch.float16 and (tensor.to(dtype).isinf() & tensor.isfinite()).any():
        raise UserError(f"{name} has values beyond the range of fp16. Use --dtype bf16.")


def state_dict_in(source: Source, place: str, ignored: Iterable[str]) -> Source:
    """Another tool's tensors: those under `place` if there are any, without the ignored patterns.

    The prefixes that DDP and torch.compile put before the names are removed.
    """
    inner = {key.removeprefix(f"{place}/"): key for key in source.outlines if key.startswith(f"{place}/")}
    names = {_WRAPPERS.sub("", name): key for name, key in (inner or {k: k for k in source.outlines}).items()}
    return Renamed(source, {name: key for name, key in names.items() if not matches(name, ignored)})


def as_main(source: Source) -> Source:
    """From names in the main network to those in a checkpoint."""
    return Renamed(source, {f"{MAIN}/{name}": name for name in source.outlines})


def of_main(source: Source) -> Source:
    return Renamed(source, {key.partition("/")[2]: key for key in source.outlines if key.startswith(f"{MAIN}/")})


def with_shared_adapters(source: Source, model: ModelSpec) -> Source:
    """A checkpoint holds a shared A once. Here every layer has it."""

    def adapter(layer: str) -> str:
        return model.adapter_of(layer.partition("/")[2]) or layer

    downs = {adapter(key.removesuffix(DOWN)): key for key in source.outlines if key.endswith(DOWN)}
    layers = [key.removesuffix(UP) for key in source.outlines if key.endswith(UP)]
    further = {layer + DOWN: downs[adapter(layer)] for layer in layers}
    return Renamed(source, further | {key: key for key in source.outlines})


class Merged:
    """A source's LoRA adapters, added into the weights that they adapt."""

    def __init__(self, source: Source, scale: float) -> None:
        self._source, self._scale = source, scale
        self.outlines = {key: outline for key, outline in source.outlines.items() if not is_adapter(key)}
        self._layers = {f"{key.removesuffix(UP)}.weight" for key in source.outlines if key.endswith(UP)}

    def fill(self, targets: Pieces) -> None:
        self._source.fill({key: piece for key, piece in targets.items() if key not in self._layers})
        for batch in batches({key: self.outlines[key] for key in targets if key in self._layers}, BATCH_BYTES):
            layers = {key: key.removesuffix(".weight") for key in batch}
            factors = {n + part: self._source.outlines[n + part] for n in layers.values() for part in (DOWN, UP)}
            whole = read_whole(self._source, batch | factors)
            for key, layer in layers.items():
                merged = whole[key].addmm_(whole[layer + UP], whole[layer + DOWN], alpha=self._scale)
                targets[key].take(Piece.whole(merged))
