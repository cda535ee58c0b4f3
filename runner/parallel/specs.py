"""The built-in parallel strategies."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.manifest.kinds import ParallelSpec

if TYPE_CHECKING:
    import torch

    from runner.parallel.engine import Engine
    from runner.parallel.world import World


class DDP(ParallelSpec):
    """Every rank holds the whole of every network."""

    def build(self, network: torch.nn.Module, world: World) -> Engine:
        from runner.parallel.ddp import DDPEngine

        return DDPEngine(network, world)
