"""The built-in parallel strategies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from runner.errors import UserError, suggest
from runner.plugin import MAIN, ConfigErrors, Footprint, LegacyDefault, ParallelSpec, PositiveInt

if TYPE_CHECKING:
    import torch

    from runner.distributed.world import World
    from runner.plugin import Engine, Manifest


class DDP(ParallelSpec):
    """Every rank holds the whole of every network."""

    def build(self, name: str, network: torch.nn.Module, world: World) -> Engine:
        return _replicated(network, world)

    def footprint(self, name: str, *, trained: bool) -> Footprint:
        return _replicated_footprint(self)


class Sharding(ParallelSpec):
    needs_process_group = True

    offload: bool = False
    """Keep what is sharded in host memory, and step it there."""
    replicate: list[str] = Field(default_factory=list)
    """Further networks that stay whole, under DDP."""

    def check_replicate(self, manifest: Manifest) -> ConfigErrors:
        further = [*manifest.objective.auxiliary_networks(), *manifest.objective.frozen_networks()]
        for name in self.replicate:
            if name not in further:
                way_out = 'For the main one use type = "ddp".' if name == MAIN else suggest(name, further)
                yield "replicate", f'the objective has no further network "{name}". {way_out}'

    def check_optimizers(self, manifest: Manifest) -> ConfigErrors:
        for name, network in manifest.trained_networks().items():
            if not network.optimizer.elementwise and name not in self.replicate:
                message = f'"{self.type}" gives the optimiser parts of tensors, but {network.optimizer.type}'
                yield "type", f'{message} needs them whole. Use "ddp".'


class FSDP(Sharding):
    sharding: Literal["full", "gradients", "hybrid"] = "full"
    """With "gradients" a block stays gathered from its forward to the end of the backward."""
    shard_size: PositiveInt | None = None
    """For "hybrid": how many processes share one copy. By default those of a node."""
    gather_dtype: Annotated[Literal["auto", "fp32", "bf16", "fp16"], LegacyDefault("fp32")] = "auto"
    """For the blocks' linear layers and convolutions. Auto is the compute dtype, if the model and torch allow it."""
    reduce_every: Annotated[Literal["auto", "step", "micro_batch"], LegacyDefault("micro_batch")] = "auto"
    """With "step", gradients accumulate unsharded and are reduced once. Auto does so where they fit."""

    @property
    def defers(self) -> bool:
        """Whether gradients are reduced only after a step's last micro-batch."""
        return self.reduce_every == "step"

    @property
    def shards(self) -> int:
        return self.shard_size or self.processes_per_node if self.sharding == "hybrid" else self.world_size

    def build(self, name: str, network: torch.nn.Module, world: World) -> Engine:
        from runner.parallel.fsdp import FSDPEngine

        return _replicated(network, world) if name in self.replicate else FSDPEngine(network, world, self)

    def footprint(self, name: str, *, trained: bool) -> Footprint:
        if name in self.replicate:
            return _replicated_footprint(self)
        share = 0 if self.offload else 1 / self.shards
        gathers: Literal["network", "block"] = "network" if self.sharding == "gradients" else "block"
        accumulated = 1 if self.defers else share
        return Footprint(share, share, accumulated, share, reduces=2, gathers=gathers, gather_dtype=self.gather_dtype)

    def for_compute_dtype(self, manifest: Manifest, compute: str) -> Manifest:
        from runner.parallel.fsdp import HAS_DTYPE_OVERRIDES

        if self.gather_dtype == "auto":
            possible = HAS_DTYPE_OVERRIDES and manifest.model.blocks_use_autocast
            return manifest.with_values("parallel", gather_dtype=compute if possible else "fp32")
        if self.gather_dtype != "fp32" and not HAS_DTYPE_OVERRIDES:
            raise UserError(f'parallel.gather_dtype = "{self.gather_dtype}" needs a later torch. Use "auto".')
        return manifest

    def check_gather_dtype(self, manifest: Manifest) -> ConfigErrors:
        if self.gather_dtype not in ("auto", "fp32", manifest.precision.compute):
            yield "gather_dtype", f'found "{self.gather_dtype}", so precision.compute must be that too. Or use "auto".'

    def check_shard_size(self, manifest: Manifest) -> ConfigErrors:
        if self.shard_size and self.sharding != "hybrid":
            yield "shard_size", 'would do nothing without sharding = "hybrid".'
        elif self.world_size % self.shards:
            yield "shard_size", f"found {self.shards}, which does not divide the {self.world_size} processes."


class DeepSpeed(Sharding):
    zero_stage: Literal[1, 2, 3] = 2

    def build(self, name: str, network: torch.nn.Module, world: World) -> Engine:
        from runner.parallel.zero import Zero3Engine, ZeroEngine

        if self._leaves_whole(name, any(parameter.requires_grad for parameter in network.parameters())):
            return _replicated(network, world)
        return (Zero3Engine if self.zero_stage == 3 else ZeroEngine)(network, world, self)

    def footprint(self, name: str, *, trained: bool) -> Footprint:
        if self._leaves_whole(name, trained):
            return _replicated_footprint(self)
        share = 0 if self.offload else 1 / self.world_size
        if self.zero_stage == 3:
            return Footprint(share, 0, 0, share, masters=share, buffers=share, reduces=2, gathers="layer")
        gradients = 1 if self.zero_stage == 1 else share
        return Footprint(1, gradients, gradients, share, masters=share, reduces=2)

    def _leaves_whole(self, name: str, trained: bool) -> bool:
        return name in self.replicate or not (trained or self.zero_stage == 3)

    def check_compile(self, manifest: Manifest) -> ConfigErrors:
        if self.zero_stage == 3 and manifest.train.compile:
            reason = "ZeRO-3 gathers weights in hooks on every layer, which leave nothing to compile."
            yield "/train.compile", f'{reason} Use zero_stage = 2 or parallel.type = "fsdp", or turn it off.'


def _replicated(network: torch.nn.Module, world: World) -> Engine:
    from runner.parallel.ddp import DDPEngine

    return DDPEngine(network, world)


def _replicated_footprint(spec: ParallelSpec) -> Footprint:
    # DDP's buckets stay, and take each gradient over once it is reduced.
    return Footprint(1, 0, 1, 1, buffers=1) if spec.world_size > 1 else Footprint(1, 1, 1, 1)
