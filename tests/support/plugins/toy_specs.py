"""A third-party recipe, found by entry point: regression on numbers, with faults on demand."""

from pydantic import Field

from runner.plugin import Column, ModelSpec, ObjectiveSpec, Operational, OptimizerSpec


class ToyModel(ModelSpec):
    width: int = 8
    dropout: float = 0.0
    tied: bool = False

    def build(self):
        from toy import Network

        return Network(self)

    def repeated_blocks(self, network):
        return [network.body]

    def columns(self):
        return {"x": Column("x")}

    def data_module(self, data, assets, device):
        from toy import Numbers

        return Numbers()


class ToyObjective(ObjectiveSpec):
    nonfinite_steps: list[int] = Field(default_factory=list)
    """In these steps, counted from 1, the last position's loss is NaN."""
    spike_steps: list[int] = Field(default_factory=list)
    """In these steps, the first micro-batch's loss is huge."""
    crash_step: Operational[int | None] = None
    """In this step the rank that has the last position raises."""
    pause: Operational[float] = 0.0
    teacher: bool = False
    """Adds a frozen network's output to the target."""
    say: Operational[str | None] = None
    """An environment variable to print."""

    def build(self, manifest):
        from toy import Regression

        return Regression(self, manifest.train.global_batch)

    def frozen_networks(self):
        return ("teacher",) if self.teacher else ()

    def build_network(self, name, manifest):
        return manifest.model.build()


class Adafactor(OptimizerSpec):
    def build(self, groups):
        import torch

        return torch.optim.Adafactor(groups)


class SGD(OptimizerSpec):
    elementwise = True

    momentum: float = 0.0

    def build(self, groups):
        import torch

        return torch.optim.SGD(groups, momentum=self.momentum)
