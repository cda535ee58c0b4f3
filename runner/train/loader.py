"""This rank's slots, step after step, prepared ahead of the loop."""

from __future__ import annotations

import itertools
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from runner.data.interfaces import Dataset
from runner.data.order import Order
from runner.data.samples import Samples
from runner.errors import RunnerError
from runner.manifest.schema import Manifest
from runner.parallel.world import World
from runner.processes import STOP_SIGNALS, die_with_parent
from runner.train.draws import Draws, Slot
from runner.train.interfaces import Objective
from runner.train.parcels import Parcel

_STEPS_AHEAD = 32
"""For fetching remote files."""
_BURST_STEPS, _QUICK_SECONDS = 16, 0.005


class Work(NamedTuple):
    slot: Slot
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
    samples: Samples
    world: World

    @property
    def steps(self) -> int:
        return self.order.steps

    def __getitem__(self, step: int) -> list[Work]:
        """The work of the step that follows `step` finished ones."""
        return [self._prepare(slot, self.order.rows(step, slot.positions), n) for n, slot in self._slots(step)]

    def held_out_work(self, step: int) -> Iterator[Work]:
        """Bucket after bucket, so that the ranks have the same shape at each turn."""
        size = self.manifest.train.micro_batch
        for _, groups in itertools.groupby(self.samples.held_out_groups, lambda group: group.bucket):
            bucket = list(groups)
            start, stop = bucket[0].start, bucket[-1].stop
            for first in self.world.share(range(start, stop, size), self.world.sequence.size):
                positions = range(first or start, min(stop, (first or start) + size))
                slot = Slot(step, self.steps, positions.start, positions, training=False)
                yield self._prepare(slot, self.samples.held_out[positions.start : positions.stop].tolist(), first)

    def held_out_counts(self) -> dict[str, float]:
        return next(self.held_out_work(0)).counts

    def from_step(self, start: int) -> Iterator[list[Work]]:
        workers, pin = self.manifest.data.workers, self.world.device.type == "cuda"
        if not workers and not pin:
            return self._in_bursts(start)
        loader: DataLoader[Any] = DataLoader(
            range(self.steps),  # type: ignore[arg-type]
            batch_size=None,
            sampler=range(start, self.steps),
            collate_fn=lambda step: Parcel.of(self._in_turn_or_error(step)),  # type: ignore[arg-type]
            num_workers=workers,
            pin_memory=pin,
            worker_init_fn=lambda _: die_with_parent(),
            multiprocessing_context="fork" if workers else None,
        )
        # Loader processes inherit this mask. A signal to the whole group must not end them before the rank has saved.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return map(_opened, iter(loader))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _in_bursts(self, step: int) -> Iterator[list[Work]]:
        """Quick steps are prepared several at a time, while the CPU's caches are warm, and by all ranks at once."""
        quick = False
        while step < self.steps:
            began, stop = time.monotonic(), step + (_BURST_STEPS - step % _BURST_STEPS if quick else 1)
            ready = [self._in_turn(later) for later in range(step, min(stop, self.steps))]
            step, quick = stop, time.monotonic() - began < _QUICK_SECONDS * len(ready)
            yield from ready

    def _in_turn(self, step: int) -> list[Work]:
        later = min(step + _STEPS_AHEAD, self.steps - 1)
        with self.samples.fetching_ahead(
            lambda: [row for _, slot in self._slots(later) for row in self.order.rows(later, slot.positions)]
        ):
            return self[step]

    def _in_turn_or_error(self, step: int) -> list[Work] | RunnerError:
        """The DataLoader would put a traceback into the message of an error that is raised."""
        try:
            return self._in_turn(step)
        except RunnerError as error:
            return error

    def _slots(self, step: int) -> Iterator[tuple[int | None, Slot]]:
        """Each with its number, which is None for a filler."""
        train = self.manifest.train
        for number in self.world.share(range(train.slots), self.world.sequence.size):
            first = (number or 0) * train.micro_batch
            yield number, Slot(step, self.steps, number or 0, range(first, first + train.micro_batch))

    def _prepare(self, slot: Slot, rows: list[int], number: int | None) -> Work:
        batch = [self.dataset[row] for row in rows]
        inputs, counts = self.objective.prepare(batch, slot, Draws(self.manifest.seed, slot))
        return Work(slot, inputs, counts, weight=(number is not None) / self.world.sequence.size)


def _opened(parcel: Parcel) -> list[Work]:
    if isinstance(work := parcel.opened(), RunnerError):
        raise work
    return work


def counts_of(work: Sequence[Work]) -> dict[str, float]:
    """This rank's part of each term's count."""
    return {term: sum(item.weight * item.counts[term] for item in work) for term in work[0].counts}
