"""Counters for requests to S3 and for collectives on the host, and ranks that are threads."""

from __future__ import annotations

import contextlib
import pickle
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

from benchmarks.many_ranks import RANKS_PER_NODE
from benchmarks.racing import TTS
from runner.distributed.world import World
from runner.manifest.resolve import resolve
from runner.runs.attempt import Attempt
from runner.runs.store import Store

T = TypeVar("T")


def new_attempt(store: Store, ranks: int, *settings: str) -> Attempt:
    """Create a run of the TTS demo on this many ranks, with one sample for each."""
    per_node = min(ranks, RANKS_PER_NODE)
    parallel = (f"parallel.nodes={ranks // per_node}", f"parallel.processes_per_node={per_node}", "parallel.type=fsdp")
    spec = resolve(
        TTS, ["launch.on=external", *parallel, f"train.global_batch={ranks}", "train.micro_batch=1", *settings]
    )
    return store.new_run("many").start_after(None, spec)


@contextlib.contextmanager
def store_traffic() -> Iterator[Counter[str]]:
    """Count this process's HTTP "requests" to S3, and the "bytes" that it downloads."""
    from aiobotocore.httpsession import AIOHTTPSession

    traffic, send = Counter[str](), AIOHTTPSession.send

    async def counted(session: Any, request: Any) -> Any:
        response = await send(session, request)
        size = int(response.headers.get("content-length", 0)) if request.method == "GET" else 0
        traffic.update(requests=1, bytes=size)
        return response

    with mock.patch.object(AIOHTTPSession, "send", counted):
        yield traffic


class _Meeting:
    """The shared side of a process group whose ranks are threads."""

    def __init__(self, size: int) -> None:
        self.given: list[Any] = [None] * size
        self.result: Any = None
        self.combine: Callable[[list[Any]], Any] = list
        self.barrier = threading.Barrier(size, self._complete)

    def _complete(self) -> None:
        self.result = self.combine(self.given)


@dataclass
class _Member:
    """One rank's side of a process group."""

    rank: int
    meeting: _Meeting

    def exchange(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Wait for all ranks' values, and return what `combine` makes of them."""
        self.meeting.given[self.rank], self.meeting.combine = value, combine
        self.meeting.barrier.wait()
        return self.meeting.result


class ThreadRanks:
    """Stands in for `torch.distributed` under `World`, and counts the bytes of the objects that the ranks receive."""

    def __init__(self, size: int) -> None:
        self.size, self.received = size, [0] * size

    def run(self, work: Callable[[World], T]) -> list[T]:
        """Call `work` for every rank at once, and return the results."""
        meetings = _Meeting(self.size), _Meeting(self.size)

        def as_rank(rank: int) -> T:
            groups: list[Any] = [_Member(rank, meeting) for meeting in meetings]
            try:
                return work(World(torch.device("cpu"), rank, self.size, rank % RANKS_PER_NODE, RANKS_PER_NODE, *groups))
            except BaseException:
                for meeting in meetings:
                    meeting.barrier.abort()
                raise

        with mock.patch("runner.distributed.world.dist", self), _rare_switches(), ThreadPoolExecutor(self.size) as pool:
            futures = [pool.submit(as_rank, rank) for rank in range(self.size)]
        # Raise the error that broke the barriers, if there is one.
        for future in sorted(futures, key=lambda done: isinstance(done.exception(), threading.BrokenBarrierError)):
            future.result()
        return [future.result() for future in futures]

    def all_reduce(self, tensor: Tensor, group: _Member) -> None:
        tensor.copy_(group.exchange(tensor, lambda tensors: torch.stack(tensors).sum(0)))

    def all_gather_object(self, values: list[Any], value: Any, group: _Member) -> None:
        values[:], size = group.exchange(value, _with_padded_size)
        self.received[group.rank] += size

    def gather_object(self, value: Any, values: list[Any] | None, dst: int, group: _Member) -> None:
        gathered, size = group.exchange(value, _with_padded_size)
        if group.rank == dst and values:
            values[:] = gathered
            self.received[group.rank] += size

    def broadcast_object_list(self, values: list[Any], src: int, group: _Member) -> None:
        sent = group.exchange(values, lambda given: pickle.dumps(given[src]))
        if group.rank != src:
            values[:] = pickle.loads(sent)
            self.received[group.rank] += len(sent)


@contextlib.contextmanager
def _rare_switches() -> Iterator[None]:
    """Keep a thousand threads that wait for the GIL from waking up every 5 ms."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def _with_padded_size(values: list[Any]) -> tuple[list[Any], int]:
    """Return the values and their size in transit. torch pads every rank's pickle to the longest."""
    return list(values), len(values) * max(len(pickle.dumps(value)) for value in values)
