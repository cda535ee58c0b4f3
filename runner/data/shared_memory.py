"""A loader process's result in one block of memory. Handing each tensor over by itself would take milliseconds."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64
"""As torch's allocator has it. A CPU kernel may round differently at another one."""
_MOST_BY_PIPE = 1 << 20


@dataclass(frozen=True)
class SharedBatch:
    pickled: bytes
    block: Any
    """A tensor, which travels as shared memory, or an array, which goes through the pipe."""

    @classmethod
    def of(cls, value: Any) -> SharedBatch:
        starts: dict[torch.UntypedStorage, int] = {}
        size = 0

        class Packer(pickle.Pickler):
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

        Packer(stream := io.BytesIO()).dump(value)
        block = torch.empty(size, dtype=torch.uint8)
        for storage, start in starts.items():
            block[start : start + storage.nbytes()] = block.new_empty(0).set_(storage)
        return cls(stream.getvalue(), block if size > _MOST_BY_PIPE else block.numpy())

    def pin_memory(self) -> SharedBatch:
        """The DataLoader's thread calls this."""
        return replace(self, block=torch.as_tensor(self.block).pin_memory())

    def opened(self) -> Any:
        block = self.block if isinstance(self.block, Tensor) else torch.from_numpy(self.block).clone()

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, place: Any) -> Tensor:
                dtype, shape, stride, offset = place
                return block.new_empty(0, dtype=dtype).set_(block.untyped_storage(), offset, shape, stride)

        return Unpacker(io.BytesIO(self.pickled)).load()
