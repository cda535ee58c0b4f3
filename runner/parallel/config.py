"""The `[parallel]` tables of the built-in strategies."""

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
    """DistributedDataParallel: every rank holds a full copy of every network."""

    def build(self, name: str, network: torch.nn.Module, world: World) -> Engine:
        return _replicated(network, world)

    def footprint(self, name: str, *, trained: bool) -> Footprint:
        return _replicated_footprint(self)

    def block_offloading_conflict(self) -> str | None:
        return None


class Sharding(ParallelSpec):
    """Settings that the sharded strategies have in common."""

    needs_process_group = True

    offload: bool = False
    """Keep the sharded state in CPU memory, and run the optimizer step there."""
    replicate: list[str] = Field(default_factory=list)
    """Auxiliary or frozen networks that are not sharded, and use DDP instead."""

    def check_replicate(self, manifest: Manifest) -> ConfigErrors:
        auxiliary = [*manifest.objective.auxiliary_networks(), *manifest.objective.frozen_networks()]
        for name in self.replicate:
            if name not in auxiliary:
                hint = 'For the main network use type = "ddp".' if name == MAIN else suggest(name, auxiliary)
                yield "replicate", f'the objective has no auxiliary network "{name}". {hint}'

    def check_optimizers(self, manifest: Manifest) -> ConfigErrors:
        for name, network in manifest.trained_networks().items():
            if not network.optimizer.elementwise and name not in self.replicate:
                message = f'"{self.type}" gives the optimizer shards of tensors, but {network.optimizer.type}'
                yield "type", f'{message} {network.optimizer.sharding_conflict}. Use "ddp".'


class FSDP(Sharding):
    """PyTorch's FSDP2: parameters, gradients and optimizer state are sharded across the ranks."""

    sharding: Literal["full", "gradients", "hybrid"] = "full"
    """With "full", a block's weights are freed after its forward pass. With "gradients", they stay gathered until
    the step's last backward pass ends. "hybrid" shards within groups of `shard_size` processes and replicates across
    groups."""
    shard_size: PositiveInt | None = None
    """For "hybrid": how many processes one copy of the network is sharded over. The default is those of one node."""
    gather_dtype: Annotated[Literal["auto", "fp32", "bf16", "fp16"], LegacyDefault("fp32")] = "auto"
    """The dtype in which the blocks' linear layers and convolutions are all-gathered. "auto" is the compute dtype if
    the model and the torch version allow it, otherwise fp32."""
    reduce_every: Annotated[Literal["auto", "step", "micro_batch"], LegacyDefault("micro_batch")] = "auto"
    """How often gradients are reduced. With "step" they accumulate unsharded and are reduced once per step. "auto"
    chooses that if they fit in memory."""

    @property
    def defers(self) -> bool:
        """Whether gradients are reduced only after a step's last micro-batch."""
        return self.reduce_every == "step"

    @property
    def shards(self) -> int:
        """The number of ranks that one copy of a network is sharded over."""
        return self.shard_size or self.processes_per_node if self.sharding == "hybrid" else self.world_size

    def build(self, name: str, network: torch.nn.Module, world: World) -> Engine:
        from runner.parallel.fsdp import FSDPEngine

        return _replicated(network, world) if name in self.replicate else FSDPEngine(network, world, self)

    def footprint(self, name: str, *, trained: bool) -> Footprint:
        if name in self.replicate:
            return _replicated_footprint(self)
        fraction = 0 if self.offload else 1 / self.shards
        gathers: Literal["network", "block"] = "network" if self.sharding == "gradients" else "block"
        accumulated = 1 if self.defers else fraction
        return Footprint(
            fraction, fraction, accumulated, fraction, reduces=2, gathers=gathers, gather_dtype=self.gather_dtype
        )

    def for_compute_dtype(self, manifest: Manifest, compute: str) -> Manifest:
        from runner.parallel.fsdp import HAS_DTYPE_OVERRIDES

        if self.gather_dtype == "auto":
            possible = HAS_DTYPE_OVERRIDES and manifest.model.blocks_use_autocast
            return manifest.with_values("parallel", gather_dtype=compute if possible else "fp32")
        if self.gather_dtype != "fp32" and not HAS_DTYPE_OVERRIDES:
            raise UserError(f'parallel.gather_dtype = "{self.gather_dtype}" needs a newer torch. Use "auto".')
        return manifest

    def block_offloading_conflict(self) -> str | None:
        return 'FSDP shards the frozen weights itself. Use parallel.offload = true instead, or parallel.type = "ddp".'

    def check_gather_dtype(self, manifest: Manifest) -> ConfigErrors:
        if self.gather_dtype not in ("auto", "fp32", manifest.precision.compute):
            yield "gather_dtype", f'found "{self.gather_dtype}", so precision.compute must be that too. Or use "auto".'

    def check_shard_size(self, manifest: Manifest) -> ConfigErrors:
        if self.shard_size and self.sharding != "hybrid":
            yield "shard_size", 'would do nothing without sharding = "hybrid".'
        elif self.world_size % self.shards:
            yield "shard_size", f"found {self.shards}, which does not divide the {self.world_size} processes."


class DeepSpeed(Sharding):
    """DeepSpeed ZeRO."""

    zero_stage: Literal[1, 2, 3] = 2
    """Stage 1 shards the optimizer state, stage 2 also the gradients, and stage 3 also the weights."""

    def build(self, name: str, network: torch.nn.Module, world: World) -> Engine:
        from runner.parallel.zero import Zero3Engine, ZeroEngine

        if self._is_replicated(name, any(parameter.requires_grad for parameter in network.parameters())):
            return _replicated(network, world)
        return (Zero3Engine if self.zero_stage == 3 else ZeroEngine)(network, world, self)

    def footprint(self, name: str, *, trained: bool) -> Footprint:
        if self._is_replicated(name, trained):
            return _replicated_footprint(self)
        fraction = 0 if self.offload else 1 / self.world_size
        if self.zero_stage == 3:
            return Footprint(fraction, 0, 0, fraction, masters=fraction, buffers=fraction, reduces=2, gathers="layer")
        gradients = 1 if self.zero_stage == 1 else fraction
        return Footprint(1, gradients, gradients, fraction, masters=fraction, reduces=2)

    def block_offloading_conflict(self) -> str | None:
        if self.zero_stage == 3:
            return 'ZeRO-3 shards the frozen weights itself. Use parallel.offload = true instead, or "ddp".'
        return 'DeepSpeed needs all weights on the GPU, to broadcast them at the start. Use parallel.type = "ddp".'

    def _is_replicated(self, name: str, trained: bool) -> bool:
        return name in self.replicate or not (trained or self.zero_stage == 3)

    def check_compile(self, manifest: Manifest) -> ConfigErrors:
        if self.zero_stage == 3 and manifest.train.compile:
            reason = "ZeRO-3 gathers weights in hooks on every layer, which leave nothing to compile."
            yield "/train.compile", f'{reason} Use zero_stage = 2 or parallel.type = "fsdp", or turn it off.'


def _replicated(network: torch.nn.Module, world: World) -> Engine:
    from runner.parallel.ddp import DDPEngine

    return DDPEngine(network, world)


def _replicated_footprint(spec: ParallelSpec) -> Footprint:
    # DDP's buckets stay allocated, and each gradient becomes a view of its bucket once it is reduced.
    return Footprint(1, 0, 1, 1, buffers=1) if spec.world_size > 1 else Footprint(1, 1, 1, 1)
