"""The network and the sampler of the recipe in layered_specs.py."""

import json

import torch
from torch import nn

from runner.hub.lora import scaled_adapters
from runner.plugin import GeneratedOutput, Sampler


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = nn.Linear(48, 48), nn.Linear(48, 48), nn.Linear(48, 48)
        self.line = nn.Conv1d(12, 12, 3, padding=2, dilation=2)
        self.image = nn.Conv2d(12, 12, 3, padding=1, padding_mode="reflect")
        self.video = nn.Conv3d(12, 12, (1, 3, 3), padding=(0, 1, 1))
        self.grouped = nn.Conv2d(12, 12, 1, groups=3)

    def forward(self, x):
        x = x + self.out(self.q(x) * self.k(x))
        y = self.grouped(self.image(self.line(x.view(-1, 12, 4)).view(-1, 12, 2, 2)))
        return x + self.video(y[:, :, None]).flatten(1).tanh()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks, self.head = nn.Linear(1, 48), nn.Sequential(Block(), Block()), nn.Linear(48, 1)

    def forward(self, x, *, late=False):
        return self.head(self.blocks(self.first(x)))


class Outputs(Sampler):
    """Writes the network's outputs for the numbers in the prompt."""

    def __init__(self, scale, device):
        self.scale, self.device = scale, device

    def generate(self, network, prompt, key):
        with scaled_adapters(network, self.scale):
            y = network(torch.tensor([[float(word)] for word in prompt.split()], device=self.device))
        return GeneratedOutput(".json", json.dumps(y.flatten().tolist()).encode())
