"""The file format of a checkpoint's tensors. Each rank writes the shards that it holds, and reads those that it needs.

A shard is a contiguous range of a flattened tensor, so a checkpoint can be read under any strategy and any number of
ranks. A safetensors file holds at most one shard of a tensor, under the tensor's name. An 8-bit shard also has
`NAME#scales` and `NAME#codebook` in that file. The index lists each tensor by part and name, with its shape, its dtype
and, under "pieces", the file, start and stop of each shard.

Every rank reads the index, so it must not grow with the number of ranks. In format 2, a piece may therefore have a
fourth element, a count: that many consecutive ranks hold consecutive shards of this length, in files whose names differ
only in the rank.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from runner.distributed.shards import BlockQuantization, Shard, Shards
from runner.hub.serialization import serialized
from runner.hub.weights import batches, meta_tensor
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, CorruptCheckpoint

FILE_BYTES = 64 << 20
"""The size at which a new file is started. A single larger shard gets a file of its own."""
_MOST_RANKS_IN_FORMAT_1 = 16
"""Up to this many ranks, the index lists every shard, so that earlier releases can read the checkpoint."""


@dataclass
class ShardWriter:
    """Writes one rank's shards, and records their files and index entries for `commit`."""

    rank: int
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    index: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(
        self,
        checkpoint: Checkpoint,
        owner: Attempt,
        part: str,
        shards: Shards,
        on_file: Callable[[], None] = lambda: None,
    ) -> None:
        """Write these shards to new files of one part of the checkpoint, calling `on_file` after each file."""
        # Scalars, such as step counts, get their own files: every rank needs them, and should not have to read a large
        # file for them.
        scalars = {key: shard.values for key, shard in shards.items() if not shard.shape}
        others = {key: shard.values for key, shard in shards.items() if shard.shape}
        for batch in (*batches(scalars, FILE_BYTES), *batches(others, FILE_BYTES)):
            suffix = f"-{self.rank}-{len(self.files)}.safetensors"
            for key in list(batch):
                shard = shards[key]
                dtype = str(torch.float32 if shard.quantization else shard.values.dtype).removeprefix("torch.")
                location = [part + suffix, shard.start, shard.stop]
                self.index.setdefault(part, {})[key] = {"shape": shard.shape, "dtype": dtype, "pieces": [location]}
                if shard.quantization:
                    batch |= {f"{key}#{name}": tensor for name, tensor in shard.quantization._asdict().items()}
            self.files.update([checkpoint.write(owner, part, suffix, serialized(batch))])
            on_file()


def commit(checkpoint: Checkpoint, owner: Attempt, writers: Sequence[ShardWriter], state: dict[str, Any]) -> None:
    """Merge the ranks' index entries, check that the shards tile every tensor, and commit the checkpoint."""
    files: dict[str, dict[str, Any]] = {}
    index: dict[str, dict[str, Any]] = {}
    for writer in writers:
        files |= writer.files
        for part, entries in writer.index.items():
            for key, entry in entries.items():
                index.setdefault(part, {}).setdefault(key, entry | {"pieces": []})["pieces"] += entry["pieces"]
    is_compact = len(writers) > _MOST_RANKS_IN_FORMAT_1
    for entries in index.values():
        for key, entry in entries.items():
            starts, stops = zip(*sorted(location[1:] for location in entry["pieces"]), strict=True)
            if (*starts, math.prod(entry["shape"])) != (0, *stops):
                raise RuntimeError(f"The ranks' shards of {key} have gaps or overlaps: {entry}")
            if is_compact:
                entry["pieces"] = _with_counts(entry["pieces"])
    for part, contents in (("index", index), ("state", state)):
        name, entry = checkpoint.write(owner, part, ".json", json.dumps(contents).encode())
        files[name] = entry | ({"format": 2} if is_compact and part == "index" else {})
    checkpoint.commit(owner, files)


def _with_counts(pieces: list[list[Any]]) -> list[list[Any]]:
    """Merge the pieces that continue one another, given in rank order, and drop the empty ones."""
    merged: list[list[Any]] = []
    for file, start, stop in pieces:
        if merged and _nth_shard(merged[-1], merged[-1][3]) == (file, start, stop):
            merged[-1][3] += 1
        elif start < stop:
            merged.append([file, start, stop, 1])
    return merged


def _nth_shard(piece: list[Any], n: int) -> tuple[str, int, int]:
    """Return the file, start and stop of one of the shards that a piece stands for."""
    file, start, stop = piece[:3]
    if n:
        part, rank, rest = file.split("-")
        file = f"{part}-{int(rank) + n}-{rest}"
    return file, start + n * (stop - start), stop + n * (stop - start)


def _overlapping(pieces: list[list[Any]], target: Shard) -> Iterator[tuple[str, int, int]]:
    """Yield the file, start and stop of each stored shard that overlaps `target`."""
    for piece in pieces:
        start, length, count = piece[1], piece[2] - piece[1], piece[3] if len(piece) > 3 else 1
        if length and target.start < target.stop:
            first, last = (target.start - start) // length, (target.stop - 1 - start) // length
            yield from (_nth_shard(piece, n) for n in range(max(0, first), min(count, last + 1)))


class CheckpointReader:
    """A weight source for one part of a checkpoint. It is empty if the checkpoint lacks that part."""

    def __init__(self, checkpoint: Checkpoint, part: str) -> None:
        self._checkpoint, self._index = checkpoint, checkpoint.index.get(part, {})
        self.meta_tensors = {key: meta_tensor(e["shape"], getattr(torch, e["dtype"])) for key, e in self._index.items()}
        self._file_names = {name.partition("-")[2]: name for name in checkpoint.files}
        self._cached_file: tuple[str, Mapping[str, Tensor]] = ("", {})

    def fill(self, targets: Shards) -> None:
        by_file: dict[str, list[tuple[str, int]]] = {}
        to_requantize: Shards = {}
        for key, target in targets.items():
            locations = list(_overlapping(self._index[key]["pieces"], target))
            if target.quantization and [location[1:] for location in locations] != [(target.start, target.stop)]:
                # The quantization blocks start elsewhere, so assemble the shard in float32 and quantize it again.
                to_requantize[key] = target.like(torch.empty(target.values.shape))
            for file, start, _ in locations:
                by_file.setdefault(file, []).append((key, start))
        for file, shards_in_file in by_file.items():
            tensors = self._read(file)
            for key, start in shards_in_file:
                is_quantized = f"{key}#scales" in tensors
                quantization = (
                    BlockQuantization(*(tensors[f"{key}#{name}"] for name in BlockQuantization._fields))
                    if is_quantized
                    else None
                )
                to_requantize.get(key, targets[key]).copy_from(
                    Shard(tensors[key], targets[key].shape, start, quantization)
                )
        for key, shard in to_requantize.items():
            targets[key].copy_from(shard)

    def _read(self, file: str) -> Mapping[str, Tensor]:
        # Blocks are loaded in order, so the next block's tensors are usually in the file that was read last.
        if self._cached_file[0] != file:
            self._cached_file = ("", {})
            try:
                self._cached_file = (file, safetensors.torch.load(self._checkpoint.read(self._file_names[file])))
            except safetensors.SafetensorError as error:
                raise CorruptCheckpoint(
                    f"{self._checkpoint.folder / self._file_names[file]} is not a safetensors file"
                ) from error
        return self._cached_file[1]
