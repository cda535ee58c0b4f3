"""Computes a function over a range ahead of its consumer, in forked `DataLoader` workers."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from runner.data.shared_memory import SharedBatch
from runner.errors import RunnerError
from runner.processes import STOP_SIGNALS, die_with_parent

T = TypeVar("T")


def prefetched(work: Callable[[int], T], numbers: range, workers: int, *, pin: bool = False) -> Iterator[T]:
    """Yield `work(number)` for each number, in order. With no workers, this process computes each on demand."""
    if not workers and not pin:
        return map(work, numbers)

    def collate(number: Any) -> SharedBatch:
        try:
            return SharedBatch.of(work(number))
        except RunnerError as error:
            # Send the error as a value. If it were raised, the DataLoader would add a traceback to its message.
            return SharedBatch.of(error)

    loader: DataLoader[Any] = DataLoader(
        range(numbers.stop),  # type: ignore[arg-type]
        batch_size=None,
        sampler=numbers,
        collate_fn=collate,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=lambda _: die_with_parent(),
        multiprocessing_context="fork" if workers else None,
    )
    # The workers inherit this mask, so a stop signal to the process group cannot kill them before the rank has saved.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return map(_unpack, iter(loader))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _unpack(batch: SharedBatch) -> Any:
    if isinstance(result := batch.opened(), RunnerError):
        raise result
    return result
