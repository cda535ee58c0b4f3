"""Stateless randomness: every draw is a hash of (seed, step, position, name), so a resume restores no generator."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_MICRO_BATCH_KEY = "slot"
"""It is hashed into seeds, so changing it would change every stored run's noise."""


@dataclass(frozen=True)
class MicroBatch:
    """Identifies a micro-batch: some consecutive positions of one optimizer step's global batch."""

    step: int
    """How many optimizer steps came before this one."""
    steps: int
    """How many steps the run has in all."""
    number: int
    """Its index among the step's micro-batches."""
    positions: range
    """Its samples' indices in the global batch."""
    training: bool = True
    """False during evaluation."""


def derive(*parts: object) -> int:
    """Hash the parts to a 128-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=16).digest())


def seed_torch(device: torch.device, *parts: object) -> None:
    """Seed torch's global generators, which initializers and dropout layers use, from the parts."""
    seed = derive(*parts) >> 65
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


class Draws:
    """The random numbers of one micro-batch. They are made on the CPU, so they are the same on every device.

    A draw's `name` selects its stream: the same name gives the same numbers again.
    """

    def __init__(self, seed: int, micro_batch: MicroBatch) -> None:
        # Held-out draws leave out the step, so that evaluations at different steps can be compared.
        self._stream = (seed, micro_batch.step) if micro_batch.training else (seed, "held out")
        self._micro_batch = micro_batch

    def uniform(self, name: str) -> Tensor:
        """Return a tensor [B] with one number in [0, 1) for each sample."""
        values = [_unit(derive(self._stream, position, name)) for position in self._micro_batch.positions]
        return torch.tensor(values, dtype=torch.float32)

    def joint_uniform(self, name: str) -> float:
        """Return one number in [0, 1) for the whole micro-batch."""
        return _unit(derive(self._stream, _MICRO_BATCH_KEY, self._micro_batch.number, name))

    def normal(self, name: str, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Return standard normal noise for each sample, in its own shape, so that padding does not change it."""
        pairs = zip(self._micro_batch.positions, shapes, strict=True)
        return [normal(shape, self._stream, position, name) for position, shape in pairs]

    def normal_for(self, name: str, number: int, shape: Sequence[int]) -> Tensor:
        """Return standard normal noise for one sample, given its index in the micro-batch."""
        return normal(shape, self._stream, self._micro_batch.positions[number], name)

    def seed_dropout(self, phase: str, device: torch.device) -> None:
        """Seed torch's global generators for this micro-batch and phase. The loop calls this."""
        seed_torch(device, self._stream, _MICRO_BATCH_KEY, self._micro_batch.number, phase)


def normal(shape: Sequence[int], *parts: object) -> Tensor:
    """Return standard normal noise on the CPU that depends only on the parts."""
    # torch's CPU generator keeps only 32 bits of a seed, so a long run would repeat its noise.
    generator = np.random.Generator(np.random.PCG64(derive(*parts)))
    return torch.from_numpy(generator.standard_normal(tuple(shape), dtype=np.float32))


def _unit(bits: int) -> float:
    """Map a seed to [0, 1). 24 bits are exact in float32, so the result never rounds up to 1."""
    return (bits >> 104) / (1 << 24)
