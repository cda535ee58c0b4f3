"""Exporters: the formats of `runner export --format`."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from runner.plugin.config.spec import Component

if TYPE_CHECKING:
    from runner.hub.assets import Assets
    from runner.hub.weights import WeightSource
    from runner.plugin.config.manifest import Manifest
    from runner.storage import Location


class ExporterSpec(Component):
    """Base class of an export format. Only `write` is required."""

    kind: ClassVar[str] = "exporter"

    def require_fit(self, manifest: Manifest) -> None:
        """Raise `UserError` if this run cannot be exported in this format. Called before any weights are read."""

    def takes_adapters(self, manifest: Manifest) -> bool:
        """Whether `write` is given a LoRA's tensors alone. Otherwise it gets all weights, with the adapters merged."""
        return False

    @abstractmethod
    def write(self, weights: WeightSource, manifest: Manifest, assets: Assets, out: Location) -> None:
        """Write the main network to `out`. `weights` are named as in its state dict, with a tied tensor only once.

        Write only through `out`, which keeps a backup of any file of the user's that it replaces.
        """
