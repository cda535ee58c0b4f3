"""The network, data and objective of the toy recipe. Its configs are in toy_specs.py."""

import os
import time

import torch
from torch import nn

from runner.plugin import TOKENS, DataModule, Dataset, Encoder, LossTerm, Objective, PreparedBatch, SampleShape


class Network(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(1, spec.width), nn.Tanh(), nn.Dropout(spec.dropout))
        self.head = nn.Linear(spec.width, 1)
        self.late = nn.Parameter(torch.zeros(1))
        self.never_used = nn.Parameter(torch.ones(1))
        self.gain = self.body[0].bias if spec.tied else 1

    def forward(self, x, *, late):
        y = self.head(self.body(x) * self.gain)
        return y + self.late if late else y


class Number(Encoder):
    reads, identity = ("x",), "toy"

    def encode(self, row):
        return {"x": torch.tensor([float(row["x"])])}, SampleShape()


class Numbers(DataModule):
    def __init__(self):
        self.encoders = {"x": Number()}

    def dataset(self, data, stats):
        return NumberDataset(data)


class NumberDataset(Dataset):
    def __init__(self, data):
        self.data, self.assets, self.notes = data, {}, []

    def __getitem__(self, row):
        return self.data.features("x", row)["x"]


class Regression(Objective):
    def __init__(self, spec, global_batch):
        self.spec, self.last = spec, global_batch - 1
        self.phases = {"fit": ("model",)}

    def prepare(self, batch, micro_batch, draws):
        x = torch.stack(batch)
        target = x.sin() + 0.1 * torch.stack(draws.normal("noise", [(1,)] * len(batch)))
        # Micro-batches differ in how many elements count, so a mean of means would be wrong.
        scored = draws.uniform("scored") < 0.7
        faulty = micro_batch.training and self.last in micro_batch.positions
        if faulty and micro_batch.step + 1 in self.spec.nonfinite_steps:
            target[-1] = float("nan")
        if micro_batch.training and 0 in micro_batch.positions and micro_batch.step + 1 in self.spec.spike_steps:
            target += 100
        crash = faulty and micro_batch.step + 1 == self.spec.crash_step
        return PreparedBatch(
            (x, target, scored, micro_batch.step >= 3, crash), {"error": float(scored.sum()), TOKENS: 2 * len(x)}
        )

    def loss(self, phase, networks, inputs, carry):
        x, target, scored, late, crash = inputs
        if crash:
            raise ZeroDivisionError("the toy broke")
        if self.spec.say:
            print("said", os.environ[self.spec.say])
        if self.spec.teacher:
            target = target + networks["teacher"](x, late=False)
        time.sleep(self.spec.pause)
        return {"error": LossTerm(((networks["model"](x, late=late).float() - target).square()[:, 0] * scored).sum())}
