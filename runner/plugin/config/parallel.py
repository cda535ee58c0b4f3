"""TODO(docstring)."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from runner.plugin.config.spec import (
    Component,
    ConfigErrors,
    PositiveFloat,
    PositiveInt,
)

if TYPE_CHECKING:
    import torch

    from runner.distributed.world import World
    from runner.plugin.config.manifest import Manifest
    from runner.plugin.engine import Engine


@dataclass(frozen=True)
class Footprint:
    """What one device keeps of a network under a strategy, as shares of the whole."""

    weights: float
    gradients: float
    """At the end of a step that has one micro-batch for each rank."""
    accumulated: float
    """The gradients from one micro-batch to the next."""
    optimizer: float
    masters: float = 0
    """A second copy of the trained weights, for the optimiser."""
    buffers: float = 0
    """Room of the gradients' size that is never given back."""
    reduces: int = 0
    """How many blocks' gradients are whole at a time, where the others are split."""
    gathers: Literal["network", "block", "layer"] | None = None
    """What is made whole at a time, where the weights are split."""
    gather_dtype: str = "fp32"
    """Of the blocks' linear layers and convolutions, while they are whole."""


class ParallelSpec(Component):
    kind: ClassVar[str] = "parallel"
    default_type = "ddp"
    needs_process_group: ClassVar[bool] = False
    """Even with one process."""

    nodes: PositiveInt = 1
    processes_per_node: Annotated[int, Field(ge=1, le=1024)] = 1
    sequence: PositiveInt = 1
    """How many processes share each micro-batch, by splitting its tokens."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Auto takes the GPUs if there are any."""
    threads: Literal["auto"] | Annotated[int, Field(ge=1, le=1024)] = "auto"
    """For each process. Auto is OMP_NUM_THREADS, else its share of the cores, up to 8. It affects rounding."""
    timeout_minutes: PositiveFloat = 30.0
    """Ranks that make no progress for so long count as hung, and are ended."""

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def data_size(self) -> int:
        """How many micro-batches are computed at once."""
        return self.world_size // self.sequence

    @abstractmethod
    def build(self, name: str, network: torch.nn.Module, world: World) -> Engine: ...

    @abstractmethod
    def footprint(self, name: str, *, trained: bool) -> Footprint: ...

    def for_compute_dtype(self, manifest: Manifest, compute: str) -> Manifest:
        """The manifest, with this table's settings that follow the compute dtype decided."""
        return manifest

    def check_sequence(self, manifest: Manifest) -> ConfigErrors:
        if self.world_size % self.sequence:
            yield "sequence", f"found {self.sequence}, which does not divide the {self.world_size} processes."
        if self.sequence > 1 and (reason := manifest.model.sequence_conflict(self.sequence)):
            yield "sequence", f"found {self.sequence}, but {reason}"
