"""Sends a loader process's result as one block of memory. Sharing each tensor separately would take milliseconds."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64
"""The alignment of torch's allocator. A CPU kernel may round differently at another alignment."""
_MAX_PIPE_BYTES = 1 << 20


@dataclass(frozen=True)
class SharedBatch:
    """A pickled value whose tensors are all stored in one contiguous block."""

    pickled: bytes
    block: Any
    """A tensor, which is sent as shared memory, or for a small block a NumPy array, which is sent through the pipe."""

    @classmethod
    def of(cls, value: Any) -> SharedBatch:
        """Pickle a value, copying the storage of its tensors into the block. Tensors that share storage still do."""
        starts: dict[torch.UntypedStorage, int] = {}
        size = 0

        class BlockPickler(pickle.Pickler):
            def persistent_id(self, item: Any) -> Any:
                nonlocal size
                if type(item) is not Tensor or item.layout != torch.strided or item.requires_grad:
                    return None
                if (storage := item.untyped_storage()) not in starts:
                    starts[storage], size = size, size + storage.nbytes() + -storage.nbytes() % _ALIGNMENT
                return (
                    item.dtype,
                    tuple(item.shape),
                    item.stride(),
                    starts[storage] // item.itemsize + item.storage_offset(),
                )

        BlockPickler(stream := io.BytesIO()).dump(value)
        block = torch.empty(size, dtype=torch.uint8)
        for storage, start in starts.items():
            block[start : start + storage.nbytes()] = block.new_empty(0).set_(storage)
        return cls(stream.getvalue(), block if size > _MAX_PIPE_BYTES else block.numpy())

    def pin_memory(self) -> SharedBatch:
        """Copy the block to pinned memory. The DataLoader's pinning thread calls this."""
        return replace(self, block=torch.as_tensor(self.block).pin_memory())

    def opened(self) -> Any:
        """Rebuild the value. Its tensors are views of the block."""
        block = self.block if isinstance(self.block, Tensor) else torch.from_numpy(self.block).clone()

        class BlockUnpickler(pickle.Unpickler):
            def persistent_load(self, view: Any) -> Tensor:
                dtype, shape, stride, offset = view
                return block.new_empty(0, dtype=dtype).set_(block.untyped_storage(), offset, shape, stride)

        return BlockUnpickler(io.BytesIO(self.pickled)).load()
