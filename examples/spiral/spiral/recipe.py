"""The network, the data and the loss. None of them knows of ranks, devices or checkpoints."""

import torch
from torch import nn

from runner.data.interfaces import Encoder, Measures, RowEncoder, Unreadable
from runner.train.interfaces import Prepared, Term


class Network(nn.Module):
    def __init__(self, width, blocks):
        super().__init__()
        self.first, self.last = nn.Linear(3, width), nn.Linear(width, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.SiLU(), nn.Linear(width, width)) for _ in range(blocks))

    def forward(self, points, time):
        x = self.first(torch.cat([points, time], 1))
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class Coordinates(Encoder):
    reads, identity = ("x", "y"), "points 1"

    def encode(self, row):
        try:
            return {"point": torch.tensor([float(row["x"]), float(row["y"])])}, Measures()
        except ValueError:
            raise Unreadable("holds no two numbers") from None


class Points(RowEncoder):
    def __init__(self):
        self.encoders, self.assets, self.notes = {"coordinates": Coordinates()}, {}, []

    def dataset(self, samples, survey):
        self.samples = samples
        return self

    def __getitem__(self, row):
        return self.samples.features("coordinates", row)["point"]


class Flow:
    def __init__(self, deviation):
        self.deviation, self.phases = deviation, {"flow": ("model",)}

    def prepare(self, batch, slot, draws):
        noise = self.deviation * torch.stack(draws.normal("noise", [(2,)] * len(batch)))
        return Prepared((torch.stack(batch), noise, draws.uniform("time")[:, None]), {"error": len(batch)})

    def loss(self, phase, networks, inputs, carry):
        points, noise, time = inputs
        velocity = networks["model"](noise.lerp(points, time), time)
        return {"error": Term((velocity - (points - noise)).square().sum())}
