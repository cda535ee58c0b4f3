"""Stored latents and text features: .npy, .npz, .pt and .safetensors. No code in a file is run."""

import io
import zipfile
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from runner.errors import Unreadable
from runner.media.files import MAX_FILE_BYTES, File


def read_arrays(file: File) -> dict[str, Tensor]:
    """By name, in their own types. A file's one unnamed array has the name ""."""
    data = file.read()
    try:
        loaded = _load(data)
        named = loaded if isinstance(loaded, dict) else {"": loaded}
        arrays = {name: torch.tensor(a) if isinstance(a, np.ndarray) else a for name, a in named.items()}
    except Unreadable:
        raise
    except Exception as error:  # Each of these libraries fails in its own ways on a damaged file.
        reason = (str(error).splitlines() or [type(error).__name__])[0][:100]
        raise Unreadable(f"is no .npy, .npz, .pt or .safetensors file of plain arrays ({reason})") from error
    if others := [array for array in arrays.values() if not isinstance(array, Tensor)]:
        raise Unreadable(f"holds a {type(others[0]).__name__}, not an array")
    # A view can claim a size far beyond what the file holds.
    if sum(array.numel() * array.element_size() for array in arrays.values()) > MAX_FILE_BYTES:
        raise Unreadable(f"holds more than {MAX_FILE_BYTES >> 30} GiB")
    return {name: finite(array.detach()) for name, array in arrays.items()}


def read_array(file: File) -> Tensor:
    """A file's one array, as float32."""
    arrays = read_arrays(file)
    if len(arrays) != 1:
        raise Unreadable(f"does not hold exactly one array, but {len(arrays)}")
    return arrays.popitem()[1].float()


def _load(data: bytes) -> Any:
    """By the contents, since a cell of a table has no ending."""
    if data.startswith(b"\x93NUMPY"):
        return np.load(io.BytesIO(data))
    if data[8:9] == b"{":
        return safetensors.torch.load(data)
    if data.startswith(b"PK"):
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
        if sum(member.file_size for member in members) > MAX_FILE_BYTES:
            raise Unreadable(f"would unpack to more than {MAX_FILE_BYTES >> 30} GiB")
        if all(member.filename.endswith(".npy") for member in members):
            return dict(np.load(io.BytesIO(data)))
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise Unreadable("holds values that are not finite")
    return values
