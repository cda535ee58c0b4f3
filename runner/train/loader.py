"""Loads this rank's micro-batches, step after step, ahead of the training loop."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from runner.data.on_the_fly import LoadedRows, OnTheFly
from runner.data.order import Order
from runner.data.prefetch import prefetched
from runner.data.prepared import IndexedData
from runner.data.shared_memory import SharedBatch
from runner.distributed.world import World
from runner.plugin import Dataset, Draws, Manifest, MicroBatch, Objective
from runner.train.kernels import nondeterministic_allowed

_DOWNLOAD_STEPS_AHEAD = 32


class LoadedMicroBatch(NamedTuple):
    """A micro-batch on the CPU, as the objective's `prepare` returned it."""

    micro_batch: MicroBatch
    inputs: Any
    counts: dict[str, float]
    """The denominator of each loss term in this micro-batch."""
    weight: float
    """This rank's share of the micro-batch: 1, or 1/n if n sequence-parallel ranks share it.

    It is 0 for a padding micro-batch, which a rank runs only so that all ranks take part in the same collectives.
    """

    def inputs_on(self, device: torch.device) -> Any:
        if device.type == "cpu":
            return self.inputs
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), self.inputs)


@dataclass(frozen=True)
class Loader:
    """Maps a step to this rank's micro-batches. It has no state, so training can start at any step."""

    manifest: Manifest
    objective: Objective[Any]
    dataset: Dataset
    order: Order
    data: IndexedData
    world: World

    @property
    def steps(self) -> int:
        return self.order.steps

    def __getitem__(self, step: int) -> list[LoadedMicroBatch]:
        """Return this rank's micro-batches for a step, counted from 0."""
        return [
            self._prepare(micro_batch, self.order.rows(step, micro_batch.positions), is_padding=is_padding)
            for micro_batch, is_padding in self._micro_batches(step)
        ]

    def from_step(self, start: int) -> Iterator[list[LoadedMicroBatch]]:
        """Yield the micro-batches of each step from `start` on, prefetched by `data.workers` processes."""
        steps, workers, pin = range(start, self.steps), self.manifest.data.workers, self.world.device.type == "cuda"
        if self.data.on_the_fly:
            return self._encode_on_the_fly(self.data.on_the_fly, steps, workers, pin=pin)
        return prefetched(self._load_step, steps, workers, pin=pin)

    def held_out_batches(self, step: int) -> Iterator[LoadedMicroBatch]:
        """Yield this rank's share of the held-out rows, bucket by bucket, so that all ranks run the same shapes."""
        size = self.manifest.train.micro_batch
        for _, groups in itertools.groupby(self.data.held_out_groups, lambda group: group.bucket):
            bucket = list(groups)
            start, stop = bucket[0].start, bucket[-1].stop
            for first in self.world.share(range(start, stop, size), self.world.sequence.size):
                positions = range(first or start, min(stop, (first or start) + size))
                micro_batch = MicroBatch(step, self.steps, positions.start, positions, training=False)
                rows = self.data.held_out[positions.start : positions.stop].tolist()
                yield self._prepare(micro_batch, rows, is_padding=first is None)

    def held_out_counts(self) -> dict[str, float]:
        """Return the counts of the first held-out micro-batch, whose keys name the terms that evaluation reports."""
        return next(self.held_out_batches(0)).counts

    def _load_step(self, step: int) -> list[LoadedMicroBatch]:
        with self._downloading_ahead(step):
            return self[step]

    def _encode_on_the_fly(
        self, encoders: OnTheFly, steps: range, workers: int, *, pin: bool
    ) -> Iterator[list[LoadedMicroBatch]]:
        """Decode files in the loader processes and encode them here, because a forked process cannot use the GPU."""

        def decode(step: int) -> list[LoadedRows]:
            with self._downloading_ahead(step):
                return [
                    encoders.load(self.order.rows(step, micro_batch.positions))
                    for micro_batch, _ in self._micro_batches(step)
                ]

        for step, decoded in zip(steps, prefetched(decode, steps, workers), strict=True):
            with self._downloading_ahead(step):
                batches = [
                    self._prepare(micro_batch, self.order.rows(step, micro_batch.positions), rows, is_padding=padding)
                    for (micro_batch, padding), rows in zip(self._micro_batches(step), decoded, strict=True)
                ]
            yield SharedBatch.of(batches).pin_memory().opened() if pin else batches

    def _downloading_ahead(self, step: int) -> AbstractContextManager[None]:
        """If the block reads remote files, start downloading those that a later step needs."""
        later = min(step + _DOWNLOAD_STEPS_AHEAD, self.steps - 1)
        return self.data.fetching_ahead(
            lambda: [
                row
                for micro_batch, _ in self._micro_batches(later)
                for row in self.order.rows(later, micro_batch.positions)
            ]
        )

    def _micro_batches(self, step: int) -> Iterator[tuple[MicroBatch, bool]]:
        """Yield this rank's micro-batches, each with whether it is padding. Padding repeats the step's first."""
        train = self.manifest.train
        for number in self.world.share(range(train.micro_batches), self.world.sequence.size):
            first = (number or 0) * train.micro_batch
            yield MicroBatch(step, self.steps, number or 0, range(first, first + train.micro_batch)), number is None

    def _prepare(
        self, micro_batch: MicroBatch, rows: list[int], decoded: LoadedRows | None = None, *, is_padding: bool
    ) -> LoadedMicroBatch:
        if encoders := self.data.on_the_fly:
            # The step picks the substitutes for unusable rows, and every evaluation must use the same ones.
            step = micro_batch.step if micro_batch.training else 0
            with nondeterministic_allowed(), encoders.micro_batch(rows, step, decoded) as usable:
                samples = [self.dataset[row] for row in usable]
        else:
            samples = [self.dataset[row] for row in rows]
        inputs, counts = self.objective.prepare(samples, micro_batch, Draws(self.manifest.seed, micro_batch))
        return LoadedMicroBatch(micro_batch, inputs, counts, weight=0.0 if is_padding else 1 / self.world.sequence.size)


def local_counts(micro_batches: Sequence[LoadedMicroBatch]) -> dict[str, float]:
    """Return this rank's contribution to each loss term's denominator."""
    return {term: sum(batch.weight * batch.counts[term] for batch in micro_batches) for term in micro_batches[0].counts}
