"""The manifest's tables. `runner check` imports this file, so torch is imported only where something is built."""

from runner.manifest.kinds import Column, ModelSpec, ObjectiveSpec
from runner.manifest.spec import Count, Positive


class PointsModel(ModelSpec):
    width: Count = 64
    blocks: Count = 3

    def build(self):
        from spiral.recipe import Network

        return Network(self.width, self.blocks)

    def repeated_blocks(self, network):
        return list(network.blocks)

    def columns(self):
        return {"x": Column("x"), "y": Column("y")}

    def row_encoder(self, data, assets, device):
        from spiral.recipe import Points

        return Points()


class PointsFlow(ObjectiveSpec):
    noise: Positive = 1.0
    """The deviation of the noise that the flow starts from."""

    def build(self, manifest):
        from spiral.recipe import Flow

        return Flow(self.noise)

    def check_model(self, manifest):
        if not isinstance(manifest.model, PointsModel):
            yield "type", 'trains a "points_mlp" model.'
