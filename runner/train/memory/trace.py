"""Runs the objective's forwards and backwards on tensors that have no memory, and counts what they would have."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from runner.distributed.sequence import SequenceGroup
from runner.hub.weights import DTYPES
from runner.models.meta_device import units
from runner.models.meta_model import MetaModel, build_meta_models
from runner.plugin import Draws, LossTerm, Manifest
from runner.train.memory.cuda_autocast import cuda_autocast_rules
from runner.train.precision import PrecisionPolicy

Dtypes = dict[Tensor, torch.dtype]
"""For the parameters that a strategy gathers in another dtype than their own."""


class Moment(NamedTuple):
    activations: int
    """The most bytes since the last moment: all that is neither a weight nor a finished gradient."""
    gradients: dict[str, int]
    """The finished gradients' bytes, by network."""


@dataclass
class Sizes:
    """Of one network, in bytes."""

    meta_model: MetaModel
    called: bool = True
    """Whether a training step calls it."""
    weights: int = 0
    changing: list[int] = field(default_factory=list)
    """Of each parameter that is trained or averaged."""
    gathered: int = 0
    """All weights while they are whole, when some are in 16 bits."""
    outside_blocks: int = 0
    trained_outside_blocks: int = 0
    block: int = 0
    """The largest while it is whole, as are the next."""
    trained_in_block: int = 0
    layer: int = 0


@dataclass(frozen=True)
class Trace:
    sizes: dict[str, Sizes]
    moments: list[Moment] | None
    """None if the model does not know its largest sample."""


class _Alone(SequenceGroup):
    """A rank that receives as much as it sends."""

    def _trade(self, parts: Tensor) -> Tensor:
        return parts.clone(memory_format=torch.contiguous_format)


class _Counter(TorchDispatchMode):
    def __init__(self, existing: Iterable[Tensor]) -> None:
        super().__init__()
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self._live = self._most = 0
        self._gradients: dict[str, int] = {}
        self._finished: set[int] = set()
        self.moments: list[Moment] = []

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
        self._most = max(self._most, self._live)

    def gradient_finished(self, network: str, parameter: Tensor) -> None:
        if id(parameter) not in self._finished:
            self._finished.add(id(parameter))
            self._live -= parameter.nbytes
            self.close_moment()
            self._gradients[network] = self._gradients.get(network, 0) + parameter.numel() * torch.float32.itemsize

    def close_moment(self) -> None:
        self.moments.append(Moment(self._most, dict(self._gradients)))
        self._most = self._live


def trace(manifest: Manifest, compute: str) -> Trace:
    formats = PrecisionPolicy(compute, False, torch.device("cpu"))
    with torch.device("meta"):
        plans = build_meta_models(manifest, formats, _Alone(manifest.parallel.sequence))
    dtypes = {name: _gather_dtypes(manifest, plan) for name, plan in plans.items()}
    sizes = {name: _sizes(plan, dtypes[name]) for name, plan in plans.items()}
    objective, sample = manifest.objective.build(manifest), manifest.model.largest_sample(manifest.data)
    calls = [objective.calls(phase) for phase in objective.phases]
    for name in sizes:
        sizes[name].called = any(names is None or name in names for names in calls)
    return Trace(sizes, None if sample is None else _moments(manifest, plans, dtypes, formats, sample))


def _gather_dtypes(manifest: Manifest, plan: MetaModel) -> Dtypes:
    if (dtype := manifest.parallel.footprint(plan.name, trained=plan.learns).gather_dtype) == "fp32":
        return {}
    from runner.parallel.fsdp import autocast_parameters

    return {parameter: DTYPES[dtype] for block in plan.blocks for parameter in autocast_parameters(block)}


def _sizes(plan: MetaModel, dtypes: Dtypes) -> Sizes:
    sizes = Sizes(plan, weights=sum(buffer.nbytes for buffer in plan.network.buffers()))
    for unit in units(plan.network, plan.blocks):
        size = sum(parameter.nbytes for parameter in unit.parameters.values())
        trained = sum(parameter.nbytes for parameter in unit.parameters.values() if parameter.requires_grad)
        gathered = sum(p.numel() * dtypes.get(p, p.dtype).itemsize for p in unit.parameters.values())
        sizes.weights += size
        sizes.gathered += gathered
        sizes.changing += [p.nbytes for path, p in unit.parameters.items() if plan.key(path) in plan.changing]
        sizes.layer = max([sizes.layer, *(parameter.nbytes for parameter in unit.parameters.values())])
        if unit.module is plan.network:
            sizes.outside_blocks, sizes.trained_outside_blocks = size, trained
        else:
            sizes.block, sizes.trained_in_block = max(sizes.block, gathered), max(sizes.trained_in_block, trained)
    return sizes


def _fake(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype)


def _make_fake(network: nn.Module, dtypes: Dtypes) -> Iterable[Tensor]:
    fakes: dict[Tensor, Tensor] = {
        p: nn.Parameter(_fake(p, dtypes.get(p)), p.requires_grad) for p in network.parameters()
    }
    fakes |= {buffer: _fake(buffer) for buffer in network.buffers()}
    for module in network.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, fakes[tensor])
    return fakes.values()


def _moments(
    manifest: Manifest, plans: dict[str, MetaModel], dtypes: dict[str, Dtypes], formats: PrecisionPolicy, sample: Any
) -> list[Moment]:
    objective, rows = manifest.objective.build(manifest), manifest.train.micro_batch
    micro_batch = manifest.objective.largest_micro_batch(manifest)
    inputs, _ = objective.prepare([sample] * rows, micro_batch, Draws(manifest.seed, micro_batch))
    networks = {name: plan.network for name, plan in plans.items()}

    with FakeTensorMode(allow_non_fake_inputs=True), cuda_autocast_rules():
        tensors = [tensor for name, network in networks.items() for tensor in _make_fake(network, dtypes[name])]
        trained = {name: [p for p in network.parameters() if p.requires_grad] for name, network in networks.items()}
        with _Counter(tensors) as counter:
            for name, parameters in trained.items():
                for parameter in parameters:
                    parameter.register_post_accumulate_grad_hook(partial(counter.gradient_finished, name))
            inputs, carry = tree_map_only(Tensor, _fake, inputs), dict[str, Tensor]()
            for phase, learning in objective.phases.items():
                for name, parameters in trained.items():
                    for parameter in parameters:
                        parameter.requires_grad_(name in learning)
                with formats.autocast():
                    terms = objective.loss(phase, networks, inputs, carry)
                torch.stack(
                    [term.sum.float() for term in terms.values() if isinstance(term, LossTerm)]
                ).sum().backward()
            counter.close_moment()
    return counter.moments
