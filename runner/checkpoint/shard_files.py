"""Tensors in a checkpoint's files. Each rank writes the pieces that it holds, and reads those that it needs.

A safetensors file has at most one piece of a tensor, under the tensor's name. An 8-bit piece has `NAME#scales` and
`NAME#codebook` beside it. The index says, by part and name, a tensor's shape, its type and where its pieces are.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping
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


@dataclass
class ShardWriter:
    """What one rank has written of a checkpoint."""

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
        # Other ranks need the single numbers too, and should not have to read a large file for them.
        small = {key: shard.values for key, shard in shards.items() if not shard.shape}
        large = {key: shard.values for key, shard in shards.items() if shard.shape}
        for batch in (*batches(small, FILE_BYTES), *batches(large, FILE_BYTES)):
            suffix = f"-{self.rank}-{len(self.files)}.safetensors"
            for key in list(batch):
                shard = shards[key]
                dtype = str(torch.float32 if shard.quantization else shard.values.dtype).removeprefix("torch.")
                place = [part + suffix, shard.start, shard.stop]
                self.index.setdefault(part, {})[key] = {"shape": shard.shape, "dtype": dtype, "pieces": [place]}
                if shard.quantization:
                    batch |= {f"{key}#{name}": tensor for name, tensor in shard.quantization._asdict().items()}
            self.files.update([checkpoint.write(owner, part, suffix, serialized(batch))])
            on_file()


def commit(checkpoint: Checkpoint, owner: Attempt, ranks: Iterable[ShardWriter], state: dict[str, Any]) -> None:
    files: dict[str, dict[str, Any]] = {}
    index: dict[str, dict[str, Any]] = {}
    for written in ranks:
        files |= written.files
        for part, entries in written.index.items():
            for key, entry in entries.items():
                index.setdefault(part, {}).setdefault(key, entry | {"pieces": []})["pieces"] += entry["pieces"]
    for entries in index.values():
        for key, entry in entries.items():
            starts, stops = zip(*sorted(place[1:] for place in entry["pieces"]), strict=True)
            if (*starts, math.prod(entry["shape"])) != (0, *stops):
                raise RuntimeError(f"The ranks' pieces of {key} do not make it up: {entry}")
    for part, contents in (("index", index), ("state", state)):
        files.update([checkpoint.write(owner, part, ".json", json.dumps(contents).encode())])
    checkpoint.commit(owner, files)


class CheckpointReader:
    """One part of a checkpoint, as a source. A part that it lacks is empty."""

    def __init__(self, checkpoint: Checkpoint, part: str) -> None:
        self._checkpoint, self._index = checkpoint, checkpoint.index.get(part, {})
        self.meta_tensors = {key: meta_tensor(e["shape"], getattr(torch, e["dtype"])) for key, e in self._index.items()}
        self._names = {name.partition("-")[2]: name for name in checkpoint.files}
        self._last: tuple[str, Mapping[str, Tensor]] = ("", {})

    def fill(self, targets: Shards) -> None:
        needs: dict[str, list[tuple[str, int]]] = {}
        recoded: Shards = {}
        for key, target in targets.items():
            places = [p for p in self._index[key]["pieces"] if max(p[1], target.start) < min(p[2], target.stop)]
            if target.quantization and [place[1:] for place in places] != [[target.start, target.stop]]:
                recoded[key] = target.like(torch.empty(target.values.shape))
            for file, start, _ in places:
                needs.setdefault(file, []).append((key, start))
        for file, wanted in needs.items():
            tensors = self._read(file)
            for key, start in wanted:
                coded = f"{key}#scales" in tensors
                quantization = (
                    BlockQuantization(*(tensors[f"{key}#{name}"] for name in BlockQuantization._fields))
                    if coded
                    else None
                )
                recoded.get(key, targets[key]).copy_from(Shard(tensors[key], targets[key].shape, start, quantization))
        for key, shard in recoded.items():
            targets[key].copy_from(shard)

    def _read(self, file: str) -> Mapping[str, Tensor]:
        # A block's tensors mostly lie in the file that had the last block's.
        if self._last[0] != file:
            self._last = ("", {})
            try:
                self._last = (file, safetensors.torch.load(self._checkpoint.read(self._names[file])))
            except safetensors.SafetensorError as error:
                raise CorruptCheckpoint(
                    f"{self._checkpoint.folder / self._names[file]} is no safetensors file"
                ) from error
        return self._last[1]
