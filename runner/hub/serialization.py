"""Write safetensors files without blocking other threads and without holding a whole model in memory.

`safetensors.torch.save` needs all tensors at once, and holds the GIL while it copies them. An asynchronous checkpoint
should stall training only for one copy of the state; with that function the stall would be several times as long.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from functools import cache
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from runner.hub.weights import BATCH_BYTES, WeightSource, batches, read_tensors
from runner.storage import Location


@cache
def _name_of(dtype: torch.dtype) -> str:
    """Return safetensors' name for a dtype, such as "BF16"."""
    return json.loads(safetensors.torch.save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]


def _header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> tuple[bytes, list[str]]:
    """Return the header of a safetensors file, and the order in which the tensors must follow it.

    The widest dtypes come first, so that every tensor is aligned.
    """
    order = sorted(tensors, key=lambda key: (-tensors[key].itemsize, key))
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    size = 0
    for key, tensor in zip(order, map(tensors.__getitem__, order), strict=True):
        start, size = size, size + tensor.nbytes
        header[key] = {"dtype": _name_of(tensor.dtype), "shape": tensor.shape, "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, order


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def write_streamed(source: WeightSource, metadata: Mapping[str, str], out: Location) -> None:
    """Write all tensors of `source` to one safetensors file, holding about `BATCH_BYTES` in memory at a time."""
    header, order = _header(source.meta_tensors, metadata)
    with out.writing(durable=True) as file:
        file.write(header)
        for batch in batches({key: source.meta_tensors[key] for key in order}, BATCH_BYTES):
            file.writelines(map(_bytes_of, read_tensors(source, batch).values()))


def serialized(tensors: Mapping[str, Tensor]) -> bytes:
    """Return the bytes of a safetensors file that holds `tensors`, which must be on the CPU."""
    header, order = _header(tensors)
    # Copy through a file, because Python releases the GIL for file reads and writes but not for in-memory copies.
    with open(os.memfd_create("tensors"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.write(header)
        for key in order:
            file.write(_bytes_of(tensors[key]))
        file.flush()
        file.raw.seek(0)
        return file.raw.readall()


def write_pickled(contents: Any, out: Location) -> None:
    """Write `contents` with `torch.save`, for tools that read no other format. All tensors must fit in memory."""
    with out.writing(durable=True) as file:
        torch.save(contents, file)
