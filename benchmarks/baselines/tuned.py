"""A tuned plain PyTorch loop for TTS stage 1: torchrun -m benchmarks.baselines.tuned FILE LOG_EVERY

FILE holds the network and all utterances, which stay in memory. The loop uses fused AdamW and a foreach EMA, and has no
host sync between log lines. It does not save checkpoints, skip bad steps or resume.
"""

import copy
import itertools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from runner.recipes.tts import losses, masks
from runner.recipes.tts.model import Conditioning
from runner.recipes.tts.objective import noisy_latents

BATCH = 16
Batch = tuple[Tensor, Tensor, Tensor, Tensor]


class Infilling(nn.Module):
    def __init__(self, generator: Any) -> None:
        super().__init__()
        self.generator = generator

    def forward(self, latents: Tensor, lengths: Tensor, tokens: Tensor, token_counts: Tensor) -> Tensor:
        valid, token_mask = (
            masks.length_mask(lengths, latents.shape[1]),
            masks.length_mask(token_counts, tokens.shape[1]),
        )
        fraction, start, dropout, t = torch.rand(4, len(latents))
        span = masks.span_mask(lengths, 0.7 + 0.3 * fraction, start, latents.shape[1])
        given = Conditioning(
            self.generator.encode_text(tokens, token_mask), token_mask & (dropout[:, None] > 0.2), None
        )
        noise = torch.randn_like(latents)
        x, context = noisy_latents(noise, latents, t, valid), latents * ~span[..., None]
        velocity, _ = self.generator(x, context, t, span, valid, given)
        return losses.squared_error(velocity, latents - noise, span) / span.sum()


def batches(rows: list[tuple[Tensor, Tensor]]) -> Iterator[Batch]:
    while True:
        for numbers in torch.randperm(len(rows))[: len(rows) // BATCH * BATCH].view(-1, BATCH).tolist():
            latents, tokens = map(list, zip(*(rows[number] for number in numbers), strict=True))
            lengths, token_counts = (torch.tensor([len(row) for row in part]) for part in (latents, tokens))
            yield pad_sequence(latents, True), lengths, pad_sequence(tokens, True, 1), token_counts


def optimizer_of(model: nn.Module) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LambdaLR]:
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.99), weight_decay=0, fused=True)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 30, math.cos(n / 1e7)))


def main(file: str, log_every: str) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(rank)
    generator, rows = torch.load(file, weights_only=False)
    model: nn.Module = Infilling(generator)
    live, ema = list[Tensor](model.parameters()), list[Tensor](copy.deepcopy(model).parameters())
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, schedule = optimizer_of(model)
    for step, batch in zip(itertools.count(1), batches(rows)):
        loss = model(*batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(live, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        with torch.no_grad():
            torch._foreach_lerp_(ema, live, 0.01)
        if step % int(log_every) == 0:
            if ranks > 1:
                dist.all_reduce(loss.detach())
            if rank == 0:
                print(f"step {step} loss {loss.item() / ranks:.4f} norm {norm.item():.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
