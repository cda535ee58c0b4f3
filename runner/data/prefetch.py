"""Runs a function over a range ahead of its consumer, in forked loader processes."""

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
    """The results in order. With no workers, this process computes each when it is asked for."""
    if not workers and not pin:
        return map(work, numbers)

    def packed(number: Any) -> SharedBatch:
        try:
            return SharedBatch.of(work(number))
        except RunnerError as error:
            # The DataLoader would put a traceback into the message of an error that is raised.
            return SharedBatch.of(error)

    loader: DataLoader[Any] = DataLoader(
        range(numbers.stop),  # type: ignore[arg-type]
        batch_size=None,
        sampler=numbers,
        collate_fn=packed,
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


def _opened(parcel: SharedBatch) -> Any:
    if isinstance(result := parcel.opened(), RunnerError):
        raise result
    return result
