"""Prepared data, as training reads it: any row's cells and features, at a cost that does not grow with their number."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import safetensors.torch
from numpy.typing import NDArray

from runner.data.cache.shelf import Shelf
from runner.data.files import Files
from runner.data.index import Index
from runner.data.interfaces import Features


class Group(NamedTuple):
    """The rows of one bucket and source: a stretch of `training` or `held_out`."""

    bucket: tuple[int, int, int, int]
    """Width, height, frames, and the number of its range of lengths."""
    source: int
    start: int
    stop: int


@dataclass
class Samples:
    index: Index
    training: NDArray[Any]
    """Row numbers, group after group."""
    held_out: NDArray[Any]
    groups: list[Group]
    held_out_groups: list[Group]
    shelves: Mapping[str, Shelf]
    segments: Mapping[str, list[str]]
    places: Mapping[str, NDArray[Any]]
    """By encoder, where each row's entry is."""
    files: Files
    _variants: dict[tuple[str, str], Features] = field(default_factory=dict)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return sorted({group.bucket[:2] for group in (*self.groups, *self.held_out_groups)})

    def features(self, encoder: str, row: int) -> Features:
        if (data := self.entry(encoder, row)) is None:
            return self.shelves[encoder].encode(self.index[row])[0]
        return safetensors.torch.load(data) if data else {}

    def entry(self, encoder: str, row: int) -> bytes | None:
        """None if it is damaged. Its segment is then given up, for the next start to build again."""
        number, crc, start, size = self.places[encoder][row].tolist()
        shelf, segment = self.shelves[encoder], self.segments[encoder][number]
        file = shelf.folder / f"{segment}.bin"
        with contextlib.suppress(FileNotFoundError):
            if zlib.crc32(data := self.files.read_range(file.uri, start, size)) == crc:
                return data
        print(f"The cache's {file} is damaged, so {self.index.label(row)} is encoded again.")
        shelf.discard(segment)
        return None

    def variant(self, encoder: str, name: str) -> Features:
        if (encoder, name) not in self._variants:
            self._variants[encoder, name] = self.shelves[encoder].variant(name, self.sizes)
        return self._variants[encoder, name]
