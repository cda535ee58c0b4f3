"""A source has tensors by name, and copies from them whatever pieces a rank asks for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from runner.parallel.pieces import Piece, Pieces
from runner.train.networks.adapters import DOWN, UP, is_adapter

BATCH_BYTES = 256 << 20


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
