"""This rank's slots, step after step, prepared ahead of the loop."""

from __future__ import annotations

import itertools
import time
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

_STEPS_AHEAD = 32
"""For fetching remote files."""
_BURST_STEPS, _QUICK_SECONDS = 16, 0.005


class LoadedMicroBatch(NamedTuple):
    micro_batch: MicroBatch
    inputs: Any
    counts: dict[str, float]
    weight: float
    """This rank's share of the slot. It is 0 for a filler, which makes all ranks call the networks alike."""

    def inputs_on(self, device: torch.device) -> Any:
        if device.type == "cpu":
            return self.inputs
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), self.inputs)


@dataclass(frozen=True)
class Loader:
    manifest: Manifest
    objective: Objective[Any]
    dataset: Dataset
    order: Order
    samples: IndexedData
    world: World

    @property
    def steps(self) -> int:
        return self.order.steps

    def __getitem__(self, step: int) -> list[LoadedMicroBatch]:
        """The work of the step that follows `step` finished ones."""
        return [
            self._prepare(micro_batch, self.order.rows(step, micro_batch.positions), n)
            for n, micro_batch in self._micro_batches(step)
        ]

    def held_out_work(self, step: int) -> Iterator[LoadedMicroBatch]:
        """Bucket after bucket, so that the ranks have the same shape at each turn."""
        size = self.manifest.train.micro_batch
        for _, groups in itertools.groupby(self.samples.held_out_groups, lambda group: group.bucket):
            bucket = list(groups)
            start, stop = bucket[0].start, bucket[-1].stop
            for first in self.world.share(range(start, stop, size), self.world.sequence.size):
                positions = range(first or start, min(stop, (first or start) + size))
                micro_batch = MicroBatch(step, self.steps, positions.start, positions, training=False)
                yield self._prepare(
                    micro_batch, self.samples.held_out[positions.start : positions.stop].tolist(), first
                )

    def held_out_counts(self) -> dict[str, float]:
        return next(self.held_out_work(0)).counts

    def from_step(self, start: int) -> Iterator[list[LoadedMicroBatch]]:
        workers, pin = self.manifest.data.workers, self.world.device.type == "cuda"
        if self.samples.on_the_fly:
            return self._encoding_on_the_fly(self.samples.on_the_fly, range(start, self.steps), workers, pin=pin)
        if not workers and not pin:
            return self._in_bursts(start)
        return prefetched(self._in_turn, range(start, self.steps), workers, pin=pin)

    def _encoding_on_the_fly(
        self, encoders: OnTheFly, steps: range, workers: int, *, pin: bool
    ) -> Iterator[list[LoadedMicroBatch]]:
        """A forked process cannot use the GPU, so loader processes only decode, and the rank encodes."""

        def load(step: int) -> list[LoadedRows]:
            with self._fetching_ahead(step):
                return [
                    encoders.load(self.order.rows(step, micro_batch.positions))
                    for _, micro_batch in self._micro_batches(step)
                ]

        for step, loaded in zip(steps, prefetched(load, steps, workers), strict=True):
            with self._fetching_ahead(step):
                work = [
                    self._prepare(micro_batch, self.order.rows(step, micro_batch.positions), number, own)
                    for (number, micro_batch), own in zip(self._micro_batches(step), loaded, strict=True)
                ]
            yield SharedBatch.of(work).pin_memory().opened() if pin else work

    def _in_bursts(self, step: int) -> Iterator[list[LoadedMicroBatch]]:
        """Quick steps are prepared several at a time, while the CPU's caches are warm, and by all ranks at once."""
        quick = False
        while step < self.steps:
            began, stop = time.monotonic(), step + (_BURST_STEPS - step % _BURST_STEPS if quick else 1)
            ready = [self._in_turn(later) for later in range(step, min(stop, self.steps))]
            step, quick = stop, time.monotonic() - began < _QUICK_SECONDS * len(ready)
            yield from ready

    def _in_turn(self, step: int) -> list[LoadedMicroBatch]:
        with self._fetching_ahead(step):
            return self[step]

    def _fetching_ahead(self, step: int) -> AbstractContextManager[None]:
        later = min(step + _STEPS_AHEAD, self.steps - 1)
        return self.samples.fetching_ahead(
            lambda: [
                row
                for _, micro_batch in self._micro_batches(later)
                for row in self.order.rows(later, micro_batch.positions)
            ]
        )

    def _micro_batches(self, step: int) -> Iterator[tuple[int | None, MicroBatch]]:
        """Each with its number, which is None for a filler."""
        train = self.manifest.train
        for number in self.world.share(range(train.micro_batches), self.world.sequence.size):
            first = (number or 0) * train.micro_batch
            yield number, MicroBatch(step, self.steps, number or 0, range(first, first + train.micro_batch))

    def _prepare(
        self, micro_batch: MicroBatch, rows: list[int], number: int | None, loaded: LoadedRows | None = None
    ) -> LoadedMicroBatch:
        if encoders := self.samples.on_the_fly:
            # Every evaluation has the same stand-ins.
            step = micro_batch.step if micro_batch.training else 0
            with nondeterministic_allowed(), encoders.micro_batch(rows, step, loaded) as usable:
                batch = [self.dataset[row] for row in usable]
        else:
            batch = [self.dataset[row] for row in rows]
        inputs, counts = self.objective.prepare(batch, micro_batch, Draws(self.manifest.seed, micro_batch))
        return LoadedMicroBatch(micro_batch, inputs, counts, weight=(number is not None) / self.world.sequence.size)


def counts_of(work: Sequence[LoadedMicroBatch]) -> dict[str, float]:
    """This rank's part of each term's count."""
    return {term: sum(item.weight * item.counts[term] for item in work) for term in work[0].counts}
