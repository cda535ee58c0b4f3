"""A toy network with two experts of several blocks, of which a step calls only one. It reads the toy recipe's data."""

import torch
import torch.nn.functional as F
from torch import nn

from runner.plugin import GeneratedOutput, LossTerm, Objective, PreparedBatch, Sampler


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.mix = nn.Conv2d(3, 3, (1, 3), padding=(0, 1))

    def forward(self, *, hidden, context):
        """Takes keywords and returns `context` unchanged, as some of diffusers' blocks do."""
        hidden = hidden + self.mix(hidden[:, :, None])[:, :, 0]
        return hidden + self.down(F.gelu(self.up(self.norm(hidden + context)))), context


class Network(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.stem, self.position = nn.Linear(1, spec.width), nn.Embedding(3, spec.width)
        self.experts = nn.ModuleList(nn.ModuleList(Block(spec.width) for _ in range(spec.blocks)) for _ in range(2))
        self.head = nn.Linear(spec.width, 1)

    def forward(self, x, expert):
        hidden = context = self.stem(x)[:, None] + self.position(torch.arange(3, device=x.device))
        # The second expert runs its blocks backward, so the order of `repeated_blocks` says nothing.
        for number, block in enumerate(self.experts[expert][:: -1 if expert else 1]):
            hidden, context = block(hidden=hidden, context=hidden if number == 1 else context)
        return self.head(hidden.mean(1))


class Regression(Objective):
    def __init__(self, spec):
        self.spec = spec

    def prepare(self, batch, micro_batch, draws):
        x, turns = torch.stack(batch), self.spec.turns
        poison = float("nan") if micro_batch.training and micro_batch.step + 1 in self.spec.nonfinite_steps else 0
        return PreparedBatch((x, x.sin() + poison, turns[micro_batch.step % len(turns)]), {"error": len(x)})

    def loss(self, phase, networks, inputs, carry):
        x, target, expert = inputs
        return {"error": LossTerm((networks["model"](x, expert).float() - target).square().sum())}


class BothExperts(Sampler):
    def __init__(self, device):
        self.device = device

    def generate(self, network, prompt, key):
        x = torch.full((1, 1), float(prompt), device=self.device)
        for expert in (0, 0, 1, 1):
            x = network(x, expert).float()
        return GeneratedOutput(".txt", repr(x.item()).encode())
