"""`[parallel]`: the processes, and the strategy that distributes a network over them."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from runner.plugin.config.spec import Component, ConfigErrors, PositiveFloat, PositiveInt

if TYPE_CHECKING:
    import torch

    from runner.distributed.world import World
    from runner.plugin.config.manifest import Manifest
    from runner.plugin.engine import Engine


@dataclass(frozen=True)
class Footprint:
    """What one device stores of a network under a strategy. Sizes are fractions of the unsharded size."""

    weights: float
    gradients: float
    """At the end of a step that has one micro-batch for each rank."""
    accumulated: float
    """The gradients that are kept from one micro-batch to the next."""
    optimizer: float
    masters: float = 0
    """Master weights: a second copy of the trained weights, for the optimizer."""
    buffers: float = 0
    """Communication buffers that stay allocated, relative to the gradients' size."""
    reduces: int = 0
    """If gradients are sharded: how many blocks' gradients are unsharded at a time."""
    gathers: Literal["network", "block", "layer"] | None = None
    """If weights are sharded: the unit that is all-gathered at a time."""
    gather_dtype: str = "fp32"
    """The dtype in which the blocks' linear layers and convolutions are all-gathered."""


class ParallelSpec(Component):
    """Base class of `[parallel]`."""

    kind: ClassVar[str] = "parallel"
    default_type = "ddp"
    needs_process_group: ClassVar[bool] = False
    """Whether the strategy needs a process group even with one process."""

    nodes: PositiveInt = 1
    processes_per_node: Annotated[int, Field(ge=1, le=1024)] = 1
    sequence: PositiveInt = 1
    """Sequence parallelism: how many processes share each micro-batch, by splitting its tokens."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """"auto" uses the GPUs if there are any."""
    threads: Literal["auto"] | Annotated[int, Field(ge=1, le=1024)] = "auto"
    """CPU threads per process; affects rounding. "auto" is OMP_NUM_THREADS, else its share of the cores, up to 8."""
    timeout_minutes: PositiveFloat = 30.0
    """Ranks that make no progress for this long count as hung, and are terminated."""

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self.nodes * self.processes_per_node

    @property
    def data_size(self) -> int:
        """The data-parallel size: how many micro-batches are computed at once."""
        return self.world_size // self.sequence

    @abstractmethod
    def build(self, name: str, network: torch.nn.Module, world: World) -> Engine:
        """Build the engine for the network of this name. Its parameters are still on the meta device."""

    @abstractmethod
    def footprint(self, name: str, *, trained: bool) -> Footprint:
        """Describe what one device stores of that network, for the memory estimate."""

    def for_compute_dtype(self, manifest: Manifest, compute: str) -> Manifest:
        """Return the manifest, with this table's "auto" settings that depend on the compute dtype resolved."""
        return manifest

    def block_offloading_conflict(self) -> str | None:
        """Return why `train.offload_blocks` cannot be used, or None if the engine never touches frozen weights."""
        return f'"{self.type}" places the frozen weights itself. Use parallel.type = "ddp".'

    def check_sequence(self, manifest: Manifest) -> ConfigErrors:
        if self.world_size % self.sequence:
            yield "sequence", f"found {self.sequence}, which does not divide the {self.world_size} processes."
        if self.sequence > 1 and (reason := manifest.model.sequence_conflict(self.sequence)):
            yield "sequence", f"found {self.sequence}, but {reason}"
