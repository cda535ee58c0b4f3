"""`[objective]`: the loss, and any networks that it needs beside the main one."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from runner.plugin.config.model import Initializer
from runner.plugin.config.spec import Component

if TYPE_CHECKING:
    import torch

    from runner.plugin.config.manifest import Manifest
    from runner.plugin.draws import MicroBatch
    from runner.plugin.objective import Objective


class ObjectiveSpec(Component):
    """Base class of `[objective]`. Only `build` is required."""

    kind: ClassVar[str] = "objective"

    @abstractmethod
    def build(self, manifest: Manifest) -> Objective[Any]:
        """Build the objective."""

    def auxiliary_networks(self) -> tuple[str, ...]:
        """Name the networks that are trained beside the main one, such as a critic. Each needs `[networks.NAME]`."""
        return ()

    def frozen_networks(self) -> tuple[str, ...]:
        """Name the networks that are called but not trained, such as a teacher."""
        return ()

    def build_network(self, name: str, manifest: Manifest) -> torch.nn.Module:
        """Construct one of the auxiliary or frozen networks."""
        raise KeyError(name)

    def repeated_blocks(self, name: str, network: torch.nn.Module) -> list[torch.nn.Module]:
        """As `ModelSpec.repeated_blocks`, for one of those networks."""
        return []

    def initializer(self, name: str) -> Initializer | None:
        """As `ModelSpec.initializer`, for one of those networks."""
        return None

    def largest_micro_batch(self, manifest: Manifest) -> MicroBatch:
        """Return the micro-batch that needs the most memory, for estimating activations."""
        from runner.plugin.draws import MicroBatch

        return MicroBatch(0, 1, 0, range(manifest.train.micro_batch))
