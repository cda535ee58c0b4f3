"""The main network's weights as one file: safetensors, or another tool's pickle of tensors."""

from __future__ import annotations

import argparse
import contextlib
import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from runner.distributed.shards import Shard, Shards
from runner.errors import UserError
from runner.hub.assets import Assets
from runner.hub.weights import InMemoryWeights, meta_tensor
from runner.storage import Location, require_known_format

FORMAT = 1
_METADATA_KEY = "runner"


def metadata_table(metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(table := json.loads(metadata.get(key, "{}")), dict):
            return table
    raise UserError(f'The entry "{key}" in the file\'s header is no JSON object.')


def open_weights(file: Location, local_copy: Path | None = None) -> WeightsFile | PickledFile:
    return (WeightsFile if file.name.endswith(".safetensors") else PickledFile)(file, local_copy)


class PickledFile(InMemoryWeights):
    """No code in it is run. A tensor in nested dicts is named by its keys, with "/" between them."""

    def __init__(self, file: Location, local_copy: Path | None = None) -> None:
        path = file.uri if file.is_local else str(local_copy)
        try:
            # Training scripts store their parsed arguments beside the weights.
            with torch.serialization.safe_globals([argparse.Namespace]):
                stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:  # An unpickler fails in any number of ways on a damaged file.
            raise UserError(f"{file} is damaged, or holds more than tensors and plain values.") from error
        super().__init__(dict(_tensors_in(stored, ())))
        self.assets: Assets = {}


def _tensors_in(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield "/".join(keys), value.detach()
    elif isinstance(value, dict) and len(keys) < 3:
        for key, entry in value.items():
            yield from _tensors_in(entry, (*keys, str(key)))


class WeightsFile:
    """Its tensors have their names in the network."""

    def __init__(self, file: Location, local_copy: Path | None = None) -> None:
        self._path = file.uri if file.is_local else str(local_copy)
        try:
            with safetensors.safe_open(self._path, "pt") as opened:
                names, self.metadata = opened.keys(), opened.metadata() or {}
                self.meta_tensors = {name: meta_tensor(opened.get_slice(name).get_shape()) for name in names}
        except safetensors.SafetensorError as error:
            raise UserError(f"{file} is no sound safetensors file: {error}") from error
        header: dict[str, Any] = {"format": FORMAT, "assets": {}} | metadata_table(self.metadata, _METADATA_KEY)
        require_known_format(header, FORMAT, file)
        self.assets: Assets = header["assets"]

    def fill(self, targets: Shards) -> None:
        # The file is mapped, so only the pages of this rank's pieces are read.
        with safetensors.safe_open(self._path, "pt") as opened:
            for key, target in targets.items():
                target.copy_from(Shard.whole(opened.get_tensor(key)))
