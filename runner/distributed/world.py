"""This process's place among the ranks, and the few collectives that the loop needs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from runner.activity import ActivityTracker
from runner.distributed.devices import choose_device
from runner.distributed.sequence import SequenceGroup
from runner.errors import RunnerError

T = TypeVar("T")

_MEETING_SECONDS = 5


class WorldSettings(Protocol):
    """The keys of `[parallel]` that process groups are made from."""

    @property
    def device(self) -> str: ...

    @property
    def sequence(self) -> int: ...

    @property
    def timeout_minutes(self) -> float: ...

    @property
    def needs_process_group(self) -> bool: ...


class PeerFailed(RuntimeError):
    """Another rank has failed, and reports the cause itself."""


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host_group: dist.ProcessGroup | None = None
    """Always gloo, so that agreeing on the host never waits for a GPU."""
    saving_group: dist.ProcessGroup | None = None
    """For the thread that writes checkpoints."""
    sequence: SequenceGroup = field(default_factory=SequenceGroup)
    activity: ActivityTracker = field(default_factory=ActivityTracker)

    @classmethod
    def join(cls, spec: WorldSettings, activity: ActivityTracker | None = None) -> World:
        """Read torchrun's environment, choose the device and meet the other ranks."""
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        rank, size, local_rank, local_size = (int(os.environ[name]) for name in names)
        device = choose_device(spec.device, local_rank, local_size)
        activity = activity or ActivityTracker()
        if size == 1 and not spec.needs_process_group:
            return cls(device, activity=activity)
        timeout = _timeout(spec)
        if device.type == "cuda":
            dist.init_process_group("nccl", timeout=timeout, device_id=device)
        else:
            dist.init_process_group("gloo", timeout=timeout)
        host_group: Any = dist.new_group(backend="gloo", timeout=timeout)
        saving_group: Any = dist.new_group(backend="gloo", timeout=timeout)
        sequence = SequenceGroup()
        if spec.sequence > 1:
            group, _ = dist.new_subgroups(spec.sequence, timeout=timeout)
            sequence = SequenceGroup(spec.sequence, rank % spec.sequence, group)
        return cls(device, rank, size, local_rank, local_size, host_group, saving_group, sequence, activity)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def say(self, text: str) -> None:
        if self.is_main:
            print(text)

    def share(self, items: Sequence[T], together: int = 1) -> Iterator[T | None]:
        """This rank's items, which so many neighbours get `together`.

        All ranks get equally many turns; None fills a turn with no item left.
        """
        for start in range(0, len(items), self.size // together):
            number = start + self.rank // together
            yield items[number] if number < len(items) else None

    def sum_on_host(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, group=self.host_group)
        return tensor.tolist()

    def sum_unless_failed(self, values: list[float]) -> list[float]:
        """As `sum_on_host`, but raises PeerFailed if a rank comes from `announcing_failure` instead."""
        failed, *sums = self.sum_on_host([0, *values])
        if failed:
            raise PeerFailed("another rank has failed")
        return sums

    @contextmanager
    def announcing_failure(self, length: int | None) -> Iterator[None]:
        """Around work without collectives that precedes a `sum_unless_failed` of so many values, if that is known."""
        try:
            yield
        except Exception:
            if length is not None:
                with suppress(RuntimeError):
                    self.sum_on_host([1, *[0] * length])
            raise

    def all_arrive(self, seconds: float) -> bool:
        """A barrier for the group that saves, which the others may never reach. That group is unusable after False."""
        try:
            if self.size > 1:
                work: Any = dist.all_reduce(torch.zeros(1), group=self.saving_group, async_op=True)
                work.wait(timedelta(seconds=seconds))
        except RuntimeError:
            return False
        return True

    def sum_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            self.activity.advance()
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        return self.sum_on_host([float(flag)])[0] > 0

    def gather(self, value: T, *, while_saving: bool = False) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.saving_group if while_saving else self.host_group)
        return values

    def barrier(self) -> None:
        self.any(False)

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """For work without collectives of the host's group that takes the ranks unequal times, perhaps hours.

        It ends as a barrier.
        """
        if self.size == 1:
            yield
            return
        over = threading.Event()

        def keep_meeting() -> None:
            while self.any(not over.wait(_MEETING_SECONDS)):
                pass

        meeting = ThreadPoolExecutor(1, "meeting").submit(keep_meeting)
        yield
        over.set()
        with self.activity.patiently():
            meeting.result()

    def from_main(self, work: Callable[[], T]) -> T:
        """Rank 0's result, or its complaint, on every rank."""
        result: Any = None
        with self.without_timeout():
            try:
                result = work() if self.is_main else None
            except RunnerError as error:
                result = error
        if isinstance(result := self.gather(result)[0], RunnerError):
            raise result
        return result


def _timeout(spec: WorldSettings) -> timedelta:
    """Longer than the supervisor's, since that can name the rank that hangs."""
    return timedelta(minutes=min(spec.timeout_minutes, 10**6) + 1)


def share_timeout(group: dist.ProcessGroup, spec: WorldSettings) -> None:
    """For a group that a library has made. It would have NCCL's 10 minutes."""
    c10d: Any = dist.distributed_c10d
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(_timeout(spec), group)
