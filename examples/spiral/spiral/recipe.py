"""The network, the data and the loss. None of them knows about ranks, devices or checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from runner.plugin import (
    MAIN,
    DataModule,
    Dataset,
    DatasetStats,
    Draws,
    Encoder,
    Features,
    LossTerm,
    LossTerms,
    MicroBatch,
    Networks,
    Objective,
    PreparedBatch,
    PreparedData,
    Row,
    SampleShape,
    Unreadable,
)

Inputs = tuple[Tensor, Tensor, Tensor]
"""The points [B, 2], the noise [B, 2] and the times [B, 1]."""


class Network(nn.Module):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(3, width), nn.Linear(width, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.SiLU(), nn.Linear(width, width)) for _ in range(blocks))

    def forward(self, points: Tensor, time: Tensor) -> Tensor:
        x = self.first(torch.cat([points, time], 1))
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class Coordinates(Encoder):
    reads, identity = ("x", "y"), "points 1"

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        try:
            return {"point": torch.tensor([float(row["x"]), float(row["y"])])}, SampleShape()
        except ValueError:
            raise Unreadable("does not hold two numbers") from None


class PointsDataset(Dataset):
    def __init__(self, data: PreparedData) -> None:
        self.data = data

    def __getitem__(self, row: int) -> Tensor:
        return self.data.features("coordinates", row)["point"]


class PointsDataModule(DataModule):
    def __init__(self) -> None:
        self.encoders = {"coordinates": Coordinates()}

    def dataset(self, data: PreparedData, stats: DatasetStats) -> Dataset:
        return PointsDataset(data)


class FlowMatching(Objective[Inputs]):
    """Regresses the velocity of the straight path from noise (t = 0) to data (t = 1)."""

    def __init__(self, noise_std: float) -> None:
        self.noise_std = noise_std

    def prepare(self, batch: Sequence[Tensor], micro_batch: MicroBatch, draws: Draws) -> PreparedBatch[Inputs]:
        noise = self.noise_std * torch.stack(draws.normal("noise", [(2,)] * len(batch)))
        return PreparedBatch((torch.stack(list(batch)), noise, draws.uniform("time")[:, None]), {"error": len(batch)})

    def loss(self, phase: str, networks: Networks, inputs: Inputs, carry: dict[str, Tensor]) -> LossTerms:
        points, noise, time = inputs
        velocity = networks[MAIN](noise.lerp(points, time), time)
        return {"error": LossTerm((velocity - (points - noise)).square().sum())}
