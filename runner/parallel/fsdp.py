"""torch's FSDP2: each parameter is cut along its first axis, and gathered a block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from runner.errors import UserError
from runner.parallel.engine import Engine, Scope, T
from runner.parallel.pieces import Piece, Pieces
from runner.parallel.specs import FSDP
from runner.parallel.world import World, share_timeout


@cache
def _mesh(world: World, shards: int) -> DeviceMesh:
    if shards == world.size:
        return init_device_mesh(world.device.type, (shards,))
    return init_device_mesh(world.device.type, (world.size // shards, shards), mesh_dim_names=("copy", "shard"))


class FSDPEngine(Engine):
    splits_weights = True

    def __init__(self, network: nn.Module, world: World, spec: FSDP) -> None:
        super().__init__(network, world)
        self._spec, self._mesh = spec, _mesh(world, spec.shards)
        self.shard_group = self._mesh.get_group(self._mesh.ndim - 1)
        for group in self._mesh.get_all_groups():
            share_timeout(group, spec)
        self._scope = Scope(network)
        self._units: list[Any] = []

    def adopt(self, unit: nn.Module, parameters: Collection[nn.Parameter]) -> None:
        is_root, own = unit is self.network, set(parameters)
        if scalars := [name for name, p in unit.named_parameters() if p in own and not p.ndim]:
            raise UserError(f'FSDP cannot shard {scalars[0]}, which has no axis. Use "deepspeed" or "ddp".')
        on_gpu = self.world.device.type == "cuda"
        sharded = fully_shard(
            self._scope if is_root else unit,
            mesh=self._mesh,
            reshard_after_forward=not is_root and self._spec.sharding != "gradients",
            offload_policy=CPUOffloadPolicy(pin_memory=on_gpu) if self._spec.offload else OffloadPolicy(),
            # What a block shares with others is left to the root.
            ignored_params=None if is_root else set(unit.parameters()) - own,
        )
        self._units.append(sharded)

    def start(self) -> None:
        # The first call settles where the shards lie, and which parameters count as trained.
        with torch.no_grad():
            self.run(lambda: None)
        self.release()
        self._trained: dict[str, Any] = {name: p for name, p in self.network.named_parameters() if p.requires_grad}

    def run(self, work: Callable[[], T], *, learning: bool = False, last: bool = False) -> T:
        # Every backward reduces, since gradients that waited for the last one would be whole.
        return self._scope(work)

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()

    @torch.no_grad()
    def weights(self) -> Pieces:
        def piece(parameter: Any) -> Piece:
            rows = math.ceil(parameter.shape[0] / self._spec.shards)
            start = self.world.rank % self._spec.shards * rows * math.prod(parameter.shape[1:])
            return Piece.of(parameter.to_local(), parameter.shape, start)

        return {name: piece(parameter) for name, parameter in self.network.named_parameters()}

    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad.to_local() for name, p in self._trained.items() if p.grad is not None}

    def finish_step(self) -> None:
        for parameter in self._trained.values():
            parameter.grad = None
