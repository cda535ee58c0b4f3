"""Each row's features, computed once and kept in the run store.

The cache's folder is named by the data's fingerprint and the encoder's identity. It holds shards of consecutive
rows. Ranks build the missing ones in turn, so an interrupted build goes on where it stopped, and training reads
them through a memory map.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from runner.data.index import Index
from runner.data.interfaces import Features, RowEncoder, Skipped, Unreadable
from runner.errors import UserError, listing
from runner.parallel.world import World
from runner.storage import Location, digest

FORMAT = 1
SHARD_ROWS = 1024


@dataclass
class LeftOut:
    """Reasons, by row number."""

    skipped: dict[int, str] = field(default_factory=dict)
    unreadable: dict[int, str] = field(default_factory=dict)

    def encode(self, index: Index, encoder: RowEncoder, number: int) -> Features:
        """A row's features; or none, and its reason noted."""
        try:
            with torch.no_grad():
                return encoder.encode(index.rows[number], index.root)
        except Skipped as reason:
            self.skipped[number] = str(reason)
        except Unreadable as reason:
            self.unreadable[number] = str(reason)
        return {}

    def usable(self, index: Index, max_unreadable: int) -> list[int]:
        if len(self.unreadable) > max_unreadable:
            raise UserError(
                f"{len(self.unreadable)} of the {len(index.rows)} rows in {index.root} cannot be read:\n"
                f"{listing(self._unreadable(index))}\nMend or remove them, or allow for them with data.max_unreadable."
            )
        rows = [row for row in range(len(index.rows)) if row not in self.skipped and row not in self.unreadable]
        if not rows:
            raise UserError(f"No row in {index.root} is usable:\n{listing(self.notes(index))}")
        return rows

    def notes(self, index: Index) -> list[str]:
        notes = [f"Skipped {count} rows: {reason}." for reason, count in Counter(self.skipped.values()).items()]
        if self.unreadable:
            notes.append(f"Left out {len(self.unreadable)} unreadable rows:\n{listing(self._unreadable(index))}")
        return notes

    def _unreadable(self, index: Index) -> list[str]:
        return [f"{index.label(row)}: {reason}" for row, reason in sorted(self.unreadable.items())]


class FeatureCache:
    def __init__(
        self, index: Index, fingerprint: str, encoder: RowEncoder, cache: Location, scratch: Path, world: World
    ) -> None:
        self._index, self._encoder = index, encoder
        self._folder = cache / "features" / digest([FORMAT, SHARD_ROWS, fingerprint, encoder.identity])[:32]
        shards = range(-(-len(index.rows) // SHARD_ROWS))

        self.left_out = LeftOut()
        for shard in world.share(shards):
            if shard is not None:
                self._ensure(shard, len(shards))
            # Meeting after each shard keeps a long build from reaching the collectives' timeout.
            world.barrier()
        local = self._folder
        if not local.is_local:
            local = Location.of(scratch / self._folder.name)
            for shard in shards[world.local_rank :: world.local_size]:
                (local / _name(shard)).write((self._folder / _name(shard)).read())
            world.barrier()

        self._shards = [_Shard(local / _name(shard)) for shard in shards]
        for opened in self._shards:
            self.left_out.skipped |= {int(row): why for row, why in opened.left_out["skipped"].items()}
            self.left_out.unreadable |= {int(row): why for row, why in opened.left_out["unreadable"].items()}

    def __call__(self, row: int) -> Features:
        shard, place = divmod(row, SHARD_ROWS)
        return self._shards[shard].row(place)

    def _ensure(self, shard: int, shards: int) -> None:
        file = self._folder / _name(shard)
        if file.exists() and _is_sound(file.read()):
            return
        left_out = LeftOut()
        numbers = range(shard * SHARD_ROWS, min(len(self._index.rows), (shard + 1) * SHARD_ROWS))
        rows = [left_out.encode(self._index, self._encoder, number) for number in numbers]
        file.write(_pack(rows, left_out))
        print(f"Encoded rows {numbers.start + 1} to {numbers.stop} (part {shard + 1} of {shards}).")


def _name(shard: int) -> str:
    return f"{shard:06d}.safetensors"


def _pack(rows: list[Features], left_out: LeftOut) -> bytes:
    """One flat tensor for each feature, and a table of each row's start, end and shape in it."""
    tensors = {"left_out": _text_tensor(json.dumps(vars(left_out)))}
    for name in sorted({name for row in rows for name in row}):
        present = [row[name] for row in rows if name in row]
        table, start = [], 0
        for row in rows:
            end = start + (row[name].numel() if name in row else 0)
            table.append([start, end, *row[name].shape] if name in row else [-1] * (2 + present[0].ndim))
            start = end
        tensors[f"values/{name}"] = torch.cat([tensor.flatten().cpu() for tensor in present])
        tensors[f"places/{name}"] = torch.tensor(table)
    tensors["checksum"] = _text_tensor(_checksum(tensors.items()))
    return safetensors.torch.save(tensors)


def _is_sound(data: bytes) -> bool:
    try:
        tensors = safetensors.torch.load(data)
        return _text(tensors.pop("checksum")) == _checksum(tensors.items())
    except (safetensors.SafetensorError, KeyError, ValueError):
        return False


def _checksum(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    total = hashlib.sha256()
    for name, tensor in sorted(tensors):
        total.update(name.encode())
        total.update(tensor.flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()


def _text_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _text(tensor: torch.Tensor) -> str:
    return tensor.numpy().tobytes().decode()


class _Shard:
    def __init__(self, file: Location) -> None:
        tensors = safetensors.torch.load_file(file.uri)
        self.left_out: dict[str, Any] = json.loads(_text(tensors["left_out"]))
        names = [key.removeprefix("values/") for key in tensors if key.startswith("values/")]
        self._features = {name: (tensors[f"values/{name}"], tensors[f"places/{name}"].numpy()) for name in names}

    def row(self, place: int) -> Features:
        found = {}
        for name, (values, places) in self._features.items():
            start, end, *shape = places[place].tolist()
            if start >= 0:
                found[name] = values[start:end].view(shape)
        return found
