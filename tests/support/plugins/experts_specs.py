"""The configs of the toy recipe with two experts."""

from pydantic import Field
from toy_specs import ToyModel

from runner.plugin import ObjectiveSpec, SamplerSpec


class ExpertsModel(ToyModel):
    default_sampler = "experts"

    blocks: int = 3

    def build(self):
        from experts import Network

        return Network(self)

    def repeated_blocks(self, network):
        return [block for expert in network.experts for block in expert]

    def largest_sample(self, data):
        import torch

        return torch.ones(1)


class ExpertsObjective(ObjectiveSpec):
    turns: list[int] = Field(default_factory=lambda: [0, 1, 1, 0])
    """The expert of each step, repeated."""
    nonfinite_steps: list[int] = Field(default_factory=list)

    def build(self, manifest):
        from experts import Regression

        return Regression(self)


class ExpertsSampler(SamplerSpec):
    def build(self, manifest, assets, device):
        from experts import BothExperts

        return BothExperts(device)
