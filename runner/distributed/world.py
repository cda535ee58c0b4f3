"""This process's rank, device and process groups, and the few collectives that the training loop needs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from runner.activity import ActivityTracker
from runner.distributed.devices import choose_device
from runner.distributed.sequence import SequenceGroup
from runner.errors import RunnerError

T = TypeVar("T")

_KEEPALIVE_SECONDS = 5


class WorldSettings(Protocol):
    """The keys of `[parallel]` that the process groups depend on."""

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
    """This rank's view of the distributed run. With a single rank the collectives do nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host_group: dist.ProcessGroup | None = None
    """The group for CPU collectives. It always uses gloo, so they never wait for a GPU."""
    saving_group: dist.ProcessGroup | None = None
    """A separate gloo group for the thread that writes checkpoints."""
    sequence: SequenceGroup = field(default_factory=SequenceGroup)
    activity: ActivityTracker = field(default_factory=ActivityTracker)

    @classmethod
    def join(cls, spec: WorldSettings, activity: ActivityTracker | None = None) -> World:
        """Read torchrun's environment, choose the device and create the process groups."""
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
        """Print `text` on rank 0 only."""
        if self.is_main:
            print(text)

    def share(self, items: Sequence[T], together: int = 1) -> Iterator[T | None]:
        """Yield this rank's items, assigned round-robin. Each run of `together` consecutive ranks gets the same items.

        Every rank yields equally often, so collectives stay matched. A rank with no item left yields None.
        """
        for start in range(0, len(items), self.size // together):
            number = start + self.rank // together
            yield items[number] if number < len(items) else None

    def sum_on_host(self, values: list[float]) -> list[float]:
        """All-reduce (sum) the values on the CPU, in float64."""
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, group=self.host_group)
        return tensor.tolist()

    def sum_unless_failed(self, values: list[float]) -> list[float]:
        """Like `sum_on_host`, but raise PeerFailed if another rank has failed inside `announcing_failure`."""
        failed, *sums = self.sum_on_host([0, *values])
        if failed:
            raise PeerFailed("another rank has failed")
        return sums

    @contextmanager
    def announcing_failure(self, length: int | None) -> Iterator[None]:
        """If the block raises, tell the other ranks through their next `sum_unless_failed`, and re-raise.

        The block must contain no collectives. `length` is the number of values in that next all-reduce. If it is None
        (not known), the other ranks are not told.
        """
        try:
            yield
        except Exception:
            if length is not None:
                with suppress(RuntimeError):
                    self.sum_on_host([1, *[0] * length])
            raise

    def all_arrive(self, seconds: float) -> bool:
        """Run a barrier on `saving_group`, and return whether all ranks reached it within `seconds`.

        After False, that group can no longer be used.
        """
        try:
            if self.size > 1:
                work: Any = dist.all_reduce(torch.zeros(1), group=self.saving_group, async_op=True)
                work.wait(timedelta(seconds=seconds))
        except RuntimeError:
            return False
        return True

    def sum_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-reduce (sum) the tensor in place on its device, and return it."""
        if self.size > 1:
            self.activity.advance()
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank."""
        return self.sum_on_host([float(flag)])[0] > 0

    def gather(self, value: T, *, while_saving: bool = False) -> list[T]:
        """All-gather a small picklable value, in rank order. Every rank receives `size` times the largest value."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.saving_group if while_saving else self.host_group)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Return the ranks' picklable values in rank order on rank 0, and an empty list on the other ranks."""
        values: list[Any] = [value] * self.size if self.is_main else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.host_group)
        return values

    def broadcast(self, value: T) -> T:
        """Return rank 0's picklable value on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.host_group)
        return values[0]

    def first(self, message: str | None) -> str | None:
        """Return the message of the lowest rank that has one."""
        return self.broadcast(next(filter(None, self.gather_on_main(message)), None))

    def for_saving(self) -> World:
        """Return the view for the thread that writes checkpoints, whose CPU collectives use `saving_group`."""
        return replace(self, host_group=self.saving_group)

    def barrier(self) -> None:
        self.any(False)

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """Run a block that may take some ranks hours longer than others, and end with a barrier.

        A thread all-reduces on `host_group` every few seconds so that no collective times out. The block must therefore
        not use that group itself.
        """
        if self.size == 1:
            yield
            return
        done = threading.Event()

        def keep_alive() -> None:
            while self.any(not done.wait(_KEEPALIVE_SECONDS)):
                pass

        keepalive = ThreadPoolExecutor(1, "keepalive").submit(keep_alive)
        yield
        done.set()
        with self.activity.patiently():
            keepalive.result()

    def from_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and return its result on every rank. A RunnerError is raised on every rank."""
        result: Any = None
        with self.without_timeout():
            try:
                result = work() if self.is_main else None
            except RunnerError as error:
                result = error
        if isinstance(result := self.broadcast(result), RunnerError):
            raise result
        return result


def _timeout(spec: WorldSettings) -> timedelta:
    """Return the collectives' timeout. It is longer than the agent's, because the agent can name the hanging rank."""
    return timedelta(minutes=min(spec.timeout_minutes, 10**6) + 1)


def share_timeout(group: dist.ProcessGroup, spec: WorldSettings) -> None:
    """Apply the run's timeout to a process group that a library created, in place of NCCL's default of 10 minutes."""
    c10d: Any = dist.distributed_c10d
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(_timeout(spec), group)
