"""`Naming`: how another codebase names a network's layers. One table serves both reading and writing its files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

Table = Mapping[str, str | tuple[str, ...]]
"""Maps their names to ours. A fused layer lists its parts, in the order of its output rows.

A name is that of a layer or of a single tensor. `{}` stands for the same text on both sides, such as a block's index.
"""


def in_blocks(theirs: str, ours: str, layers: Table) -> dict[str, tuple[str, ...]]:
    """Return the table for every block of a list, given the list's two names and the table within one block."""
    return {
        f"{theirs}.{{}}.{name}": tuple(f"{ours}.{{}}.{part}" for part in _as_tuple(parts))
        for name, parts in layers.items()
    }


def flattened(name: str) -> str:
    """Return a layer's name as kohya's trainers write it, with underscores for dots."""
    return name.replace(".", "_")


@dataclass(frozen=True)
class Naming:
    """Another codebase's names for a network. Whatever the table omits has the same name in both."""

    table: Table = field(default_factory=dict)
    swapped: tuple[str, ...] = ()
    """Our adaptive norm layers whose two halves, scale and shift, they store in the opposite order."""
    vectors: tuple[str, ...] = ()
    """Suffixes of their names for the tensors that they store flattened."""

    @cached_property
    def _rules(self) -> list[tuple[re.Pattern[str], str, tuple[str, ...]]]:
        return [
            (re.compile(re.escape(part).replace(r"\{\}", "(.+)")), theirs, _as_tuple(parts))
            for theirs, parts in self.table.items()
            for part in _as_tuple(parts)
        ]

    def lookup(self, ours: str) -> tuple[str, tuple[str, ...]] | None:
        """Return their name for the layer or tensor that contains ours, and all its parts, if the table has it."""
        for pattern, theirs, parts in self._rules:
            if match := pattern.fullmatch(ours):
                return theirs.format(*match.groups()), tuple(part.format(*match.groups()) for part in parts)
        return None

    def layers(self, ours: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """Map each of their layers that contains one of `ours` to all its parts."""
        return dict(self.lookup(layer) or (layer, (layer,)) for layer in ours)

    def tensors(self, ours: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """Map each of their tensors that contains one of `ours` to all its parts."""
        tensors = {}
        for name in ours:
            layer, _, leaf = name.rpartition(".")
            if not (found := self.lookup(name)) and (found := self.lookup(layer)):
                found = f"{found[0]}.{leaf}", tuple(f"{part}.{leaf}" for part in found[1])
            theirs, parts = found or (name, (name,))
            tensors[theirs] = parts
        return tensors


def _as_tuple(parts: str | tuple[str, ...]) -> tuple[str, ...]:
    return (parts,) if isinstance(parts, str) else parts
