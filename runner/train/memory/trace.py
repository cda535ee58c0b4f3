"""Runs the objective's forward and backward passes on fake tensors, and counts the memory that real ones would take."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from runner.distributed.sequence import SequenceGroup
from runner.hub.weights import DTYPES
from runner.models.meta_device import parameters_by_block
from runner.models.meta_model import MetaModel, build_meta_models
from runner.models.offloading import SavedOnHost, offloaded_parameters, require_offloadable
from runner.models.precision import PrecisionPolicy
from runner.plugin import Draws, LossTerm, Manifest
from runner.train.memory.cuda_autocast import cuda_autocast_rules

GatherDtypes = dict[Tensor, torch.dtype]
"""The dtype of each parameter that a strategy all-gathers in a dtype other than its own."""


class Snapshot(NamedTuple):
    """The memory in use at the time when one more gradient has been computed."""

    activations: int
    """The peak bytes since the previous snapshot, of everything except weights and finished gradients."""
    gradients: dict[str, int]
    """The bytes of the finished gradients, by network."""


@dataclass
class NetworkSizes:
    """The sizes of one network's weights, in bytes."""

    meta_model: MetaModel
    called: bool = True
    """Whether a training step calls it."""
    weights: int = 0
    trained: list[int] = field(default_factory=list)
    """The size of each parameter that is trained, or averaged by the EMA."""
    gathered: int = 0
    """All weights when unsharded, in the dtypes that they are all-gathered in."""
    outside_blocks: int = 0
    trained_outside_blocks: int = 0
    block: int = 0
    """The largest block when unsharded."""
    trained_in_block: int = 0
    """The most trained weights in any one block."""
    layer: int = 0
    """The largest single parameter."""
    offloaded: list[int] = field(default_factory=list)
    """The frozen weights of each block that `train.offload_blocks` keeps in host memory."""
    saved_on_host: int = 0
    """What those blocks save in host memory for one micro-batch's backward pass."""


@dataclass(frozen=True)
class Trace:
    """The sizes of each network, and the memory in use over one micro-batch."""

    sizes: dict[str, NetworkSizes]
    snapshots: list[Snapshot] | None
    """None if the model does not implement `largest_sample`."""


class _LoopbackSequenceGroup(SequenceGroup):
    """Stands in for sequence parallelism in one process: an all-to-all returns as much as it was given."""

    def _exchange(self, parts: Tensor) -> Tensor:
        return parts.clone(memory_format=torch.contiguous_format)


class _MemoryCounter(TorchDispatchMode):
    """Tracks the bytes of the live tensors that operators have created."""

    def __init__(self, existing: Iterable[Tensor]) -> None:
        super().__init__()
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self._live = self._peak = 0
        self._gradients: dict[str, int] = {}
        self._finished: set[int] = set()
        self.snapshots: list[Snapshot] = []

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operation(*arguments, **(keywords or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self._peak = max(self._peak, self._live)

    def gradient_finished(self, network: str, parameter: Tensor) -> None:
        if id(parameter) not in self._finished:
            self._finished.add(id(parameter))
            self._live -= parameter.nbytes
            self.take_snapshot()
            self._gradients[network] = self._gradients.get(network, 0) + parameter.numel() * torch.float32.itemsize

    def take_snapshot(self) -> None:
        self.snapshots.append(Snapshot(self._peak, dict(self._gradients)))
        self._peak = self._live


def trace(manifest: Manifest, compute: str) -> Trace:
    """Trace one micro-batch of the model's largest sample, in this compute dtype."""
    precision = PrecisionPolicy(compute, False, torch.device("cpu"))
    with torch.device("meta"):
        meta_models = build_meta_models(manifest, precision, _LoopbackSequenceGroup(manifest.parallel.sequence))
    require_offloadable(meta_models.values())
    dtypes = {name: _gather_dtypes(manifest, meta_model) for name, meta_model in meta_models.items()}
    sizes = {name: _sizes(meta_model, dtypes[name]) for name, meta_model in meta_models.items()}
    objective, sample = manifest.objective.build(manifest), manifest.model.largest_sample(manifest.data)
    calls = [objective.calls(phase) for phase in objective.phases]
    for name in sizes:
        sizes[name].called = any(names is None or name in names for names in calls)
        for group in offloaded_parameters(meta_models[name]):
            sizes[name].offloaded.append(sum(parameter.nbytes for parameter in group.parameters.values()))
            on_host = SavedOnHost(group, activations=manifest.train.offload_activations)
            group.module.forward = _saving_on_host(group.module.forward, on_host, sizes[name])
    return Trace(sizes, None if sample is None else _snapshots(manifest, meta_models, dtypes, precision, sample))


def _saving_on_host(forward: Callable[..., Any], on_host: SavedOnHost, sizes: NetworkSizes) -> Callable[..., Any]:
    """Wrap an offloaded block's forward, so that the saved tensors that go to the host take no device memory."""

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        if saved not in on_host:
            return saved.detach().detach
        # torch's allocator for pinned memory rounds up to a power of two.
        sizes.saved_on_host += 1 << (saved.nbytes - 1).bit_length()
        return partial(torch.empty, saved.shape, dtype=saved.dtype)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with saved_tensors_hooks(pack, lambda restore: restore()):
            return forward(*args, **kwargs)

    return wrapped


def _gather_dtypes(manifest: Manifest, meta_model: MetaModel) -> GatherDtypes:
    if (dtype := manifest.parallel.footprint(meta_model.name, trained=meta_model.is_trained).gather_dtype) == "fp32":
        return {}
    from runner.parallel.fsdp import autocast_parameters

    return {parameter: DTYPES[dtype] for block in meta_model.blocks for parameter in autocast_parameters(block)}


def _sizes(meta_model: MetaModel, dtypes: GatherDtypes) -> NetworkSizes:
    sizes = NetworkSizes(meta_model, weights=sum(buffer.nbytes for buffer in meta_model.network.buffers()))
    for group in parameters_by_block(meta_model.network, meta_model.blocks):
        size = sum(parameter.nbytes for parameter in group.parameters.values())
        trained = sum(parameter.nbytes for parameter in group.parameters.values() if parameter.requires_grad)
        gathered = sum(p.numel() * dtypes.get(p, p.dtype).itemsize for p in group.parameters.values())
        sizes.weights += size
        sizes.gathered += gathered
        sizes.trained += [
            p.nbytes for path, p in group.parameters.items() if meta_model.key(path) in meta_model.changing
        ]
        sizes.layer = max([sizes.layer, *(parameter.nbytes for parameter in group.parameters.values())])
        if group.module is meta_model.network:
            sizes.outside_blocks, sizes.trained_outside_blocks = size, trained
        else:
            sizes.block, sizes.trained_in_block = max(sizes.block, gathered), max(sizes.trained_in_block, trained)
    return sizes


def _fake(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype)


def _make_fake(network: nn.Module, dtypes: GatherDtypes) -> Iterable[Tensor]:
    fakes: dict[Tensor, Tensor] = {
        p: nn.Parameter(_fake(p, dtypes.get(p)), p.requires_grad) for p in network.parameters()
    }
    fakes |= {buffer: _fake(buffer) for buffer in network.buffers()}
    for module in network.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, fakes[tensor])
    return fakes.values()


def _snapshots(
    manifest: Manifest,
    meta_models: dict[str, MetaModel],
    dtypes: dict[str, GatherDtypes],
    precision: PrecisionPolicy,
    sample: Any,
) -> list[Snapshot]:
    objective, rows = manifest.objective.build(manifest), manifest.train.micro_batch
    micro_batch = manifest.objective.largest_micro_batch(manifest)
    inputs, _ = objective.prepare([sample] * rows, micro_batch, Draws(manifest.seed, micro_batch))
    networks = {name: meta_model.network for name, meta_model in meta_models.items()}

    with FakeTensorMode(allow_non_fake_inputs=True), cuda_autocast_rules():
        tensors = [tensor for name, network in networks.items() for tensor in _make_fake(network, dtypes[name])]
        trained = {name: [p for p in network.parameters() if p.requires_grad] for name, network in networks.items()}
        with _MemoryCounter(tensors) as counter:
            for name, parameters in trained.items():
                for parameter in parameters:
                    parameter.register_post_accumulate_grad_hook(partial(counter.gradient_finished, name))
            inputs, carry = tree_map_only(Tensor, _fake, inputs), dict[str, Tensor]()
            for phase, trained_in_phase in objective.phases.items():
                for name, parameters in trained.items():
                    for parameter in parameters:
                        parameter.requires_grad_(name in trained_in_phase)
                with precision.autocast():
                    terms = objective.loss(phase, networks, inputs, carry)
                torch.stack(
                    [term.sum.float() for term in terms.values() if isinstance(term, LossTerm)]
                ).sum().backward()
            counter.take_snapshot()
    return counter.snapshots
