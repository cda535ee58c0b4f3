"""Randomness as a pure function of (seed, step, position or slot, name): there is no generator state to save."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch: some consecutive positions of one optimiser step."""

    step: int
    """How many optimiser steps came before this one."""
    steps: int
    """How many the run has in all."""
    number: int
    positions: range
    training: bool = True


def derive(*parts: object) -> int:
    """128 bits that depend on nothing but the parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=16).digest())


def seed_torch(device: torch.device, *parts: object) -> None:
    """Seed the global generators that initialisers and dropout layers use."""
    seed = derive(*parts) >> 65
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


class Draws:
    """One slot's random numbers. They are made on the CPU, so they are the same for every device."""

    def __init__(self, seed: int, micro_batch: MicroBatch) -> None:
        # Held-out draws leave out the step, so that evaluations at different steps can be compared.
        self._stream = (seed, micro_batch.step) if micro_batch.training else (seed, "held out")
        self._micro_batch = micro_batch

    def uniform(self, name: str) -> Tensor:
        """[B], one number in [0, 1) for each position."""
        # The same text as `derive` hashes, and the same bits as `_unit` keeps, at a third of the cost.
        before, after = f"({self._stream!r}, ", f", {name!r})"
        texts = (f"{before}{position}{after}".encode() for position in self._micro_batch.positions)
        bits = np.frombuffer(b"".join([hashlib.blake2b(text, digest_size=16).digest() for text in texts]), ">u4")
        return torch.from_numpy((bits[::4] >> 8).astype(np.float32) / (1 << 24))

    def joint_uniform(self, name: str) -> float:
        """One number in [0, 1) for the whole slot."""
        return _unit(derive(self._stream, "slot", self._micro_batch.number, name))

    def normal(self, name: str, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Standard noise for each position, in that sample's own shape, so that padding does not move it."""
        pairs = zip(self._micro_batch.positions, shapes, strict=True)
        return [normal(shape, self._stream, position, name) for position, shape in pairs]

    def normal_for(self, name: str, number: int, shape: Sequence[int]) -> Tensor:
        """Standard noise for one position, by its number in the slot."""
        return normal(shape, self._stream, self._micro_batch.positions[number], name)

    def seed_dropout(self, phase: str, device: torch.device) -> None:
        seed_torch(device, self._stream, "slot", self._micro_batch.number, phase)


def normal(shape: Sequence[int], *parts: object) -> Tensor:
    # torch's CPU generator keeps only 32 bits of a seed, so a long run would repeat its noise.
    generator = np.random.Generator(np.random.PCG64(derive(*parts)))
    return torch.from_numpy(generator.standard_normal(tuple(shape), dtype=np.float32))


def _unit(bits: int) -> float:
    """24 bits are exact in float32, so the result never rounds up to 1."""
    return (bits >> 104) / (1 << 24)
