"""Weight sources for a single file: safetensors, or a `torch.save` file written by another tool."""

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
"""The version of the metadata that runner writes into the header of an exported safetensors file."""
METADATA_KEY = "runner"


def metadata_table(metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    """Return the JSON object under `key` in a safetensors header's metadata, or `{}` if the key is absent.

    Raise `UserError` if the value is not a JSON object.
    """
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(table := json.loads(metadata.get(key, "{}")), dict):
            return table
    raise UserError(f'The entry "{key}" in the file\'s header is not a JSON object.')


def open_weights(file: Location, local_copy: Path | None = None) -> WeightsFile | PickledFile:
    """Return a `WeightSource` for a file: a `WeightsFile` for `.safetensors`, and otherwise a `PickledFile`.

    If `file` is remote, download it first and pass that path as `local_copy`.
    """
    return (WeightsFile if file.name.endswith(".safetensors") else PickledFile)(file, local_copy)


class PickledFile(InMemoryWeights):
    """A `WeightSource` for a `torch.save` file, loaded with `weights_only=True` so that no code in it runs.

    A tensor in nested dicts (up to three levels) is named by its keys joined with "/", as in "state_dict/head.weight".
    Values that are not tensors are ignored, and `assets` is always empty. A file that cannot be loaded raises
    `UserError`.
    """

    def __init__(self, file: Location, local_copy: Path | None = None) -> None:
        path = file.uri if file.is_local else str(local_copy)
        try:
            # Many training scripts save their argparse arguments next to the weights.
            with torch.serialization.safe_globals([argparse.Namespace]):
                stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:  # Unpickling a corrupt file can raise almost any exception.
            raise UserError(f"{file} is corrupt, or holds more than tensors and plain values.") from error
        super().__init__(dict(_tensors_in(stored, ())))
        self.file = file
        self.assets: Assets = {}

    def mapped_tensors(self) -> dict[str, Tensor]:
        """Return the tensors in their own dtypes. They are memory-mapped, unless the file predates torch 1.6."""
        return dict(self._tensors)


def _tensors_in(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and value of each tensor in nested dicts."""
    if isinstance(value, Tensor):
        yield "/".join(keys), value.detach()
    elif isinstance(value, dict) and len(keys) < 3:
        for key, entry in value.items():
            yield from _tensors_in(entry, (*keys, str(key)))


class WeightsFile:
    """A `WeightSource` for a safetensors file. Only the header is read until `fill` is called.

    Tensors keep the names they have in the file, and `meta_tensors` reports them all as float32. `metadata` is the
    header's metadata. `assets` holds the run's assets if runner exported the file, and is otherwise empty. An invalid
    file raises `UserError`.
    """

    def __init__(self, file: Location, local_copy: Path | None = None) -> None:
        self.file = file
        self._path = file.uri if file.is_local else str(local_copy)
        try:
            with safetensors.safe_open(self._path, "pt") as opened:
                names, self.metadata = opened.keys(), opened.metadata() or {}
                self.meta_tensors = {name: meta_tensor(opened.get_slice(name).get_shape()) for name in names}
        except safetensors.SafetensorError as error:
            raise UserError(f"{file} is not a valid safetensors file: {error}") from error
        header: dict[str, Any] = {"format": FORMAT, "assets": {}} | metadata_table(self.metadata, METADATA_KEY)
        require_known_format(header, FORMAT, file)
        self.assets: Assets = header["assets"]

    def mapped_tensors(self) -> dict[str, Tensor]:
        """Return the tensors in their own dtypes, as views of the memory-mapped file."""
        return safetensors.torch.load_file(self._path)

    def fill(self, targets: Shards) -> None:
        """Copy each named tensor from the file into its target shard."""
        # The file is memory-mapped, so only the pages of this rank's shards are read.
        with safetensors.safe_open(self._path, "pt") as opened:
            for key, target in targets.items():
                target.copy_from(Shard.whole(opened.get_tensor(key)))
