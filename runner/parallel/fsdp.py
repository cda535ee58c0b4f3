"""The FSDP2 strategy: each parameter is sharded along its first axis, and all-gathered one block at a time."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.utils._pytree import tree_leaves

from runner.distributed.shards import Shard, Shards
from runner.distributed.world import World, share_timeout
from runner.errors import UserError
from runner.parallel.config import FSDP
from runner.plugin import Engine
from runner.plugin.engine import Scope, T

HAS_DTYPE_OVERRIDES = "param_dtype_override_fn" in MixedPrecisionPolicy.__dataclass_fields__
"""Whether this torch can gather some of a block's parameters in 16 bits and the rest in their own dtype."""
GATHER_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_AUTOCAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def autocast_parameters(block: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that autocast casts to 16 bits anyway: not norms, embeddings or quantized weights."""
    layers = (module for module in block.modules() if isinstance(module, _AUTOCAST_LAYERS))
    return {parameter for layer in layers for parameter in layer.parameters(recurse=False)}


@cache
def _mesh(world: World, shards: int) -> DeviceMesh:
    if shards == world.size:
        return init_device_mesh(world.device.type, (shards,))
    return init_device_mesh(world.device.type, (world.size // shards, shards), mesh_dim_names=("copy", "shard"))


class FSDPEngine(Engine):
    """Applies `fully_shard` to each block, and then to a root module that holds the remaining parameters."""

    splits_weights = True

    def __init__(self, network: nn.Module, world: World, spec: FSDP) -> None:
        super().__init__(network, world)
        self._spec, self._mesh = spec, _mesh(world, spec.shards)
        self.shard_group = self._mesh.get_group(self._mesh.ndim - 1)
        for group in self._mesh.get_all_groups():
            share_timeout(group, spec)
        self._scope = Scope(network)
        self._units: list[Any] = []
        self._calls: dict[nn.Module, list[Any]] | None = None
        """During a step's last phase: for each block, one autograd node per call whose backward has not run yet."""
        self._stays_gathered = False
        """Whether the weights are kept for the step's next micro-batch."""
        # diffusers' Flux blocks return views, and the next block never changes them in place.
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPFlux\w+\) returned a view")

    def adopt(self, unit: nn.Module, parameters: Collection[nn.Parameter]) -> None:
        is_root, owned = unit is self.network, set(parameters)
        if scalars := [name for name, p in unit.named_parameters() if p in owned and not p.ndim]:
            raise UserError(f'FSDP cannot shard {scalars[0]}, which is a scalar. Use "deepspeed" or "ddp".')
        on_gpu = self.world.device.type == "cuda"
        sharded: Any = fully_shard(
            self._scope if is_root else unit,
            mesh=self._mesh,
            reshard_after_forward=not is_root and self._spec.sharding != "gradients",
            mp_policy=MixedPrecisionPolicy() if is_root else self._precision_policy(unit),
            offload_policy=CPUOffloadPolicy(pin_memory=on_gpu) if self._spec.offload else OffloadPolicy(),
            # Parameters that a block shares with other modules are sharded by the root.
            ignored_params=None if is_root else set(unit.parameters()) - owned,
        )
        if self._spec.sharding == "gradients":
            # An objective may call the network several times. Each call's backward would gather the block again.
            sharded.set_reshard_after_backward(False, recurse=False)
        if self._spec.defers and not is_root:
            sharded.register_forward_hook(self._reduce_in_last_call)
        self._units.append(sharded)

    def _precision_policy(self, block: nn.Module) -> MixedPrecisionPolicy:
        if (dtype := GATHER_DTYPES.get(self._spec.gather_dtype)) is None:
            return MixedPrecisionPolicy()
        # Store ids, because the policy outlives the unsharded parameters and must not keep them alive.
        cast = set(map(id, autocast_parameters(block)))
        return MixedPrecisionPolicy(
            param_dtype=dtype,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
            param_dtype_override_fn=lambda parameter: dtype if id(parameter) in cast else parameter.dtype,
        )

    def start(self) -> None:
        # FSDP initializes lazily. The first call fixes the shards' storage, and which parameters count as trainable.
        with torch.no_grad():
            self.run(lambda: None)
        self.release()
        self._trained: dict[str, Any] = {name: p for name, p in self.network.named_parameters() if p.requires_grad}

    def run(self, work: Callable[[], T], *, learning: bool = False, last: bool = False) -> T:
        was_kept, self._stays_gathered = self._stays_gathered, False
        if was_kept and not learning:
            # The gathered parameters still require gradients.
            self.release()
        self._stays_gathered = self._spec.sharding == "gradients" and learning and not last
        if self._spec.defers:
            self._calls = {} if last else None
            for unit in self._units:
                unit.set_requires_gradient_sync(last, recurse=False)
        return self._scope(work)

    def _reduce_in_last_call(self, block: Any, arguments: Any, output: Any) -> None:
        """Forward hook that turns gradient reduction on only for the last of a block's calls to run its backward.

        An objective may call a block several times. Without this, the first and the last call would both reduce.
        """
        outputs = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.grad_fn]
        if self._calls is None or not outputs:
            return
        # The hook must not refer to its own node, or the graph would never be freed.
        calls, number = self._calls, len(self._calls.setdefault(block, []))
        calls[block].append(outputs[-1].grad_fn)

        def before_backward(gradient: Tensor) -> None:
            calls[block][number] = None
            more_to_come = any(node and torch._C._will_engine_execute_node(node) for node in calls[block])
            block.set_requires_gradient_sync(not more_to_come, recurse=False)

        outputs[-1].register_hook(before_backward)

    def release(self) -> None:
        if self._calls:
            self._calls.clear()
        for unit in () if self._stays_gathered else self._units:
            unit.reshard()

    @torch.no_grad()
    def weights(self) -> Shards:
        def shard(parameter: Any) -> Shard:
            rows = math.ceil(parameter.shape[0] / self._spec.shards)
            start = self.world.rank % self._spec.shards * rows * math.prod(parameter.shape[1:])
            return Shard.of(parameter.to_local(), parameter.shape, start)

        return {name: shard(parameter) for name, parameter in self.network.named_parameters()}

    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad.to_local() for name, p in self._trained.items() if p.grad is not None}

    def finish_step(self) -> None:
        for parameter in self._trained.values():
            parameter.grad = None
