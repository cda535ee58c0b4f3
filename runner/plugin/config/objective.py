"""TODO(docstring)."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from runner.plugin.config.model import Initializer
from runner.plugin.config.spec import (
    Component,
)

if TYPE_CHECKING:
    import torch

    from runner.plugin.config.manifest import Manifest
    from runner.plugin.draws import MicroBatch
    from runner.plugin.objective import Objective


class ObjectiveSpec(Component):
    kind: ClassVar[str] = "objective"

    @abstractmethod
    def build(self, manifest: Manifest) -> Objective[Any]: ...

    def auxiliary_networks(self) -> tuple[str, ...]:
        """The networks that this objective trains beside the main one."""
        return ()

    def frozen_networks(self) -> tuple[str, ...]:
        """Those that it only calls, such as a teacher."""
        return ()

    def build_network(self, name: str, manifest: Manifest) -> torch.nn.Module:
        raise KeyError(name)

    def repeated_blocks(self, name: str, network: torch.nn.Module) -> list[torch.nn.Module]:
        return []

    def initializer(self, name: str) -> Initializer | None:
        return None

    def largest_micro_batch(self, manifest: Manifest) -> MicroBatch:
        """One that takes the most memory, for estimating activations."""
        from runner.plugin.draws import MicroBatch

        return MicroBatch(0, 1, 0, range(manifest.train.micro_batch))
