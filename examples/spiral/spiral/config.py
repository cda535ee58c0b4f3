"""The manifest's tables. `runner check` imports this file, so torch is imported only where something is built."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from runner.plugin import Column, ConfigErrors, ModelSpec, ObjectiveSpec, PositiveFloat, PositiveInt, wrong_model

if TYPE_CHECKING:
    import torch

    from runner.plugin import Assets, DataModule, DataSource, Manifest, Objective


class PointsModel(ModelSpec):
    """An MLP that predicts a point's velocity."""

    width: PositiveInt = 64
    blocks: PositiveInt = 3

    def build(self) -> torch.nn.Module:
        from spiral.recipe import Network

        return Network(self.width, self.blocks)

    def repeated_blocks(self, network: torch.nn.Module) -> list[torch.nn.Module]:
        return list(network.get_submodule("blocks").children())

    def columns(self) -> dict[str, Column]:
        return {"x": Column("x"), "y": Column("y")}

    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        from spiral.recipe import PointsDataModule

        return PointsDataModule()


class PointsFlow(ObjectiveSpec):
    """Flow matching from Gaussian noise to the points."""

    noise: PositiveFloat = 1.0
    """The standard deviation of the noise."""

    def build(self, manifest: Manifest) -> Objective[Any]:
        from spiral.recipe import FlowMatching

        return FlowMatching(self.noise)

    def check_model(self, manifest: Manifest) -> ConfigErrors:
        yield from wrong_model(self, manifest, PointsModel, "points_mlp")
