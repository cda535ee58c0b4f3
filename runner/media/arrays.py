"""Reads stored latents and text features from .npy, .npz, .pt and .safetensors files, without running code in them."""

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
    """Return a file's arrays by name, in their stored dtypes. A single unnamed array has the name ""."""
    data = file.read()
    try:
        loaded = _load(data)
        named = loaded if isinstance(loaded, dict) else {"": loaded}
        arrays = {name: torch.tensor(a) if isinstance(a, np.ndarray) else a for name, a in named.items()}
    except Unreadable:
        raise
    except Exception as error:  # Each of these libraries raises its own errors on a corrupt file.
        reason = (str(error).splitlines() or [type(error).__name__])[0][:100]
        raise Unreadable(f"is not a .npy, .npz, .pt or .safetensors file of plain arrays ({reason})") from error
    if others := [array for array in arrays.values() if not isinstance(array, Tensor)]:
        raise Unreadable(f"holds a {type(others[0]).__name__}, not an array")
    # A tensor saved as an expanded view can be far larger than its file.
    if sum(array.numel() * array.element_size() for array in arrays.values()) > MAX_FILE_BYTES:
        raise Unreadable(f"holds more than {MAX_FILE_BYTES >> 30} GiB")
    return {name: finite(array.detach()) for name, array in arrays.items()}


def read_array(file: File) -> Tensor:
    """Return the only array in a file, as float32."""
    arrays = read_arrays(file)
    if len(arrays) != 1:
        raise Unreadable(f"does not hold exactly one array, but {len(arrays)}")
    return arrays.popitem()[1].float()


def _load(data: bytes) -> Any:
    """Detect the format from the contents, since a file in a table's cell has no extension."""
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
    """Return the tensor, or raise `Unreadable` if it contains NaN or infinity."""
    if not values.isfinite().all():
        raise Unreadable("holds values that are not finite")
    return values
