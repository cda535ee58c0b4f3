"""TODO(docstring)."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from runner.plugin.config.spec import (
    Component,
)

if TYPE_CHECKING:
    from runner.hub.assets import Assets
    from runner.hub.weights import WeightSource
    from runner.plugin.config.manifest import Manifest
    from runner.storage import Location


class ExporterSpec(Component):
    kind: ClassVar[str] = "exporter"

    def require_fit(self, manifest: Manifest) -> None:
        """Raise UserError for a run that has no such form."""

    def takes_adapters(self, manifest: Manifest) -> bool:
        """Whether `write` gets a LoRA's tensors alone. Otherwise it gets all weights, with the adapters merged in."""
        return False

    @abstractmethod
    def write(self, weights: WeightSource, manifest: Manifest, assets: Assets, out: Location) -> None:
        """The main network's tensors, by their names in it."""
