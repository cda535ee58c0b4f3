"""A safetensors file's bytes, made while other threads run.

`safetensors.torch.save` holds the interpreter's lock while it copies, which would stall training for several times as
long as the copy that a checkpoint is meant to cost.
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


@cache
def _name_of(dtype: torch.dtype) -> str:
    return json.loads(safetensors.torch.save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]


def serialized(tensors: Mapping[str, Tensor]) -> bytes:
    """The tensors are on the host. The widest types come first, so that all are aligned."""
    header: dict[str, Any] = {}
    size = 0
    for key, tensor in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        start, size = size, size + tensor.nbytes
        header[key] = {"dtype": _name_of(tensor.dtype), "shape": tensor.shape, "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    # Writing a file and reading it are the copies that Python makes without its lock.
    with open(os.memfd_create("tensors"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in header:
            file.write(tensors[key].reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
        file.raw.seek(0)
        return file.raw.readall()
