"""Block offloading: frozen weights stay in pinned host memory, and are on the GPU only while their block runs.

The method is FSDP2's. A parameter always is a CUDA tensor, but its storage is resized to nothing while its block is
idle. That also frees the references that autograd has saved, and torch.compile sees ordinary parameters. diffusers'
group offloading does neither, and synchronizes with the host for each block.
"""

from __future__ import annotations

import dataclasses
import itertools
import mmap
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from runner.errors import UserError
from runner.models.meta_device import BlockParameters, evenly_spaced, parameters_by_block, swap_data
from runner.models.meta_model import MetaModel
from runner.models.quantization import QuantizedLinear

RESIDENT_BLOCKS = 2
"""How many of a network's offloaded blocks are on the GPU at a time: the one that runs, and the prefetched one."""


def offloaded_parameters(meta_model: MetaModel) -> list[BlockParameters]:
    """Return the blocks to offload, each with its frozen parameters.

    They are evenly spaced, so that the blocks between them hide the transfers.
    """
    if not (fraction := meta_model.offload_fraction):
        return []
    candidates = [
        BlockParameters(block, frozen)
        for block, parameters in parameters_by_block(meta_model.network, meta_model.blocks)
        if block is not meta_model.network
        and (frozen := {path: p for path, p in parameters.items() if meta_model.key(path) not in meta_model.changing})
    ]
    return evenly_spaced(candidates, fraction)


def require_offloadable(meta_models: Iterable[MetaModel]) -> None:
    """Raise UserError if `train.offload_blocks` is set, but no network has a block with frozen weights."""
    offloading = [meta_model for meta_model in meta_models if meta_model.offload_fraction]
    if offloading and not any(map(offloaded_parameters, offloading)):
        has_blocks = any(meta_model.blocks for meta_model in offloading)
        reason = "no weight in a block is frozen" if has_blocks else "this model declares no repeated blocks"
        raise UserError(f"train.offload_blocks would do nothing, since {reason}. Set it to 0.")


class SavedOnHost:
    """Selects those of an offloaded block's tensors saved for backward that wait in host memory.

    These are copies of its frozen matrices, such as autocast's, which would keep much of the block on the GPU without
    activation checkpointing. They are recognized by shape: mistaking an activation for one only costs a transfer.
    With `activations`, so are the tensors that need gradients, which under checkpointing are the block's inputs.
    """

    def __init__(self, group: BlockParameters, *, activations: bool) -> None:
        self._block, self._activations = group.module, activations
        shapes = [tuple(parameter.shape) for parameter in group.parameters.values() if parameter.ndim > 1]
        shapes += [(m.out_features, m.in_features) for m in group.module.modules() if isinstance(m, QuantizedLinear)]
        self._shapes = {tuple(sorted(shape)) for shape in shapes}

    def __contains__(self, saved: Tensor) -> bool:
        selected = self._activations if saved.requires_grad else tuple(sorted(saved.shape)) in self._shapes
        # An expanded tensor cannot be copied into.
        if not selected or not saved.numel() or 0 in saved.stride():
            return False
        storage = saved.untyped_storage()
        return all(parameter.untyped_storage() is not storage for parameter in self._block.parameters())


class _OffloadedBlock:
    """One block's frozen parameters, and their values in host memory."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        parts = _pinned_zeros(sum(sizes), self).split(sizes)
        self._on_host = [part.view(parameter.shape) for part, parameter in zip(parts, parameters, strict=True)]
        self._on_device: list[Tensor] = []
        self._storages: list[tuple[torch.UntypedStorage, int]] = []
        """Each device tensor's storage, and its size in bytes while the block is loaded."""
        self.loaded = torch.cuda.Event()
        for parameter, values in zip(parameters, self._on_host, strict=True):
            swap_data(parameter, values)

    def move_to(self, device: torch.device) -> None:
        """Turn the parameters into tensors on the device that have no storage yet."""
        for parameter in self.parameters:
            # `.data` gives the parameter its own version counter, so autograd does not take a load for a change.
            self._on_device.append(torch.empty(parameter.shape, device=device))
            parameter.data = self._on_device[-1]
            self._storages.append((parameter.untyped_storage(), parameter.nbytes))
            parameter.untyped_storage().resize_(0)

    def load(self, stream: torch.cuda.Stream) -> None:
        """Allocate on the current stream, and start the copy on `stream`."""
        for storage, size in self._storages:
            storage.resize_(size)
        # Kernels that are still queued may use the memory that was just allocated.
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            for tensor, values in zip(self._on_device, self._on_host, strict=True):
                tensor.copy_(values, non_blocking=True)
        self.loaded.record(stream)

    def free(self, device: torch.device) -> None:
        # A block that was prefetched in vain may still be copying into this memory.
        self.loaded.wait(torch.cuda.current_stream(device))
        for storage, _ in self._storages:
            storage.resize_(0)


_Use = tuple[_OffloadedBlock, bool]
"""A block, and whether it is needed for its backward pass."""


class BlockOffloader:
    """Loads a network's offloaded blocks as they are needed, and prefetches the next one on a side stream.

    The next one is whichever followed the last time, and at first the neighbor. A wrong guess costs only time, so
    blocks may be skipped, repeated or run in any order.
    """

    def __init__(self, device: torch.device, *, activations: bool = False) -> None:
        """`activations` is `train.offload_activations`."""
        self._device, self._stream, self._activations = device, torch.cuda.Stream(device), activations
        self._blocks: dict[str, _OffloadedBlock] = {}
        """By the name of their first parameter, which is the same in the network's EMA copy."""
        self._resident: list[_OffloadedBlock] = []
        self._current: _Use | None = None
        self._next: dict[_Use, _OffloadedBlock | None] = {}

    def summary(self) -> str:
        size = sum(parameter.nbytes for block in self._blocks.values() for parameter in block.parameters)
        return f"keeps the frozen weights of {len(self._blocks)} blocks in host memory, {size / 2**30:.2f} GiB per rank"

    def allocate(self, group: BlockParameters) -> None:
        """Give a block's frozen meta parameters pinned host memory, which the caller fills before `attach`."""
        self._blocks[next(iter(group.parameters))] = _OffloadedBlock(list(group.parameters.values()))
        for earlier, later in itertools.pairwise(list(self._blocks.values())[-2:]):
            self._next[earlier, False], self._next[later, True] = later, earlier

    def attach(self, group: BlockParameters, *, shared: bool = False) -> None:
        """Make the block's forward load its weights. If `shared`, it uses those of an attached copy of itself."""
        block = self._blocks[next(iter(group.parameters))]
        if not shared:
            block.move_to(self._device)
        on_host = SavedOnHost(group, activations=self._activations)
        group.module.forward = partial(self._forward, block, on_host, group.module.forward)

    def release(self) -> None:
        """Free the blocks that are on the device. Called at the end of a forward and backward pass."""
        if self._current:
            self._next[self._current], self._current = None, None
        while self._resident:
            self._resident.pop().free(self._device)

    def _use(self, block: _OffloadedBlock, *, backward: bool) -> None:
        """Make the current stream wait for this block's weights, and prefetch the block that is expected next."""
        if (use := (block, backward)) == self._current:
            return
        if self._current:
            self._next[self._current] = block
        self._current = use
        wanted = list(dict.fromkeys([block, self._next.get(use) or block]))
        # The last block stays if there is room, since the backward pass returns to it.
        kept = [*wanted, *(other for other in self._resident if other not in wanted)][:RESIDENT_BLOCKS]
        for other in self._resident:
            if other not in kept:
                other.free(self._device)
        for other in wanted:
            if other not in self._resident:
                other.load(self._stream)
        self._resident = kept
        block.loaded.wait(torch.cuda.current_stream(self._device))

    def _forward(
        self, block: _OffloadedBlock, on_host: SavedOnHost, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._use(block, backward=False)
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        earlier_nodes = set(_autograd_nodes((args, kwargs)))
        with saved_tensors_hooks(partial(_pack, on_host), partial(self._unpack, block)):
            output = forward(*args, **kwargs)
        # Activation checkpointing may recompute the block without unpacking anything through the hooks above.
        for node in set(_autograd_nodes(output)) - earlier_nodes:
            node.register_prehook(partial(self._before_backward, block))
        return output

    def _before_backward(self, block: _OffloadedBlock, gradients: Any) -> None:
        if torch.is_grad_enabled():
            raise UserError("train.offload_blocks does not support second derivatives, as in a gradient penalty.")
        self._use(block, backward=True)

    def _unpack(self, block: _OffloadedBlock, restore: Callable[[], Tensor]) -> Tensor:
        self._use(block, backward=True)
        return restore()


def _pack(on_host: SavedOnHost, saved: Tensor) -> Callable[[], Tensor]:
    """Return a function that gives the saved tensor back, with the same strides, since kernels depend on them."""
    if not (saved.is_cuda and saved in on_host):
        # Keeping an operator's output itself would make a reference cycle.
        return saved.detach().detach
    values = torch.empty_like(saved, device="cpu", pin_memory=True).copy_(saved.detach(), non_blocking=True)
    allocate = partial(torch.empty_strided, saved.shape, saved.stride(), dtype=saved.dtype, device=saved.device)
    return lambda: allocate().copy_(values, non_blocking=True)


def _autograd_nodes(value: Any) -> Iterator[Node]:
    """Yield the nodes that made the tensors in `value`. A view that is changed in place keeps only its base's."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield from (x.grad_fn for x in (leaf, leaf._base) if x is not None and x.grad_fn)
        elif dataclasses.is_dataclass(leaf):
            yield from _autograd_nodes([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])


def _pinned_zeros(numel: int, owner: object) -> Tensor:
    """Return float32 zeros that are pinned while `owner` lives. `pin_memory` would round up to a power of two."""
    values = torch.frombuffer(mmap.mmap(-1, numel * torch.float32.itemsize), dtype=torch.float32)
    runtime = torch.cuda.cudart()
    if status := int(runtime.cudaHostRegister(values.data_ptr(), values.nbytes, 0)):
        raise UserError(
            f"train.offload_blocks could not pin more host memory (CUDA error {status}). Lower it, or use a smaller "
            "precision.frozen. runner check --model says how much host memory is needed."
        )
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(values.data_ptr())).atexit = False
    return values
