"""The worker of benchmarks/full_size.py: runs as rank 0, with torch's fake process group as the other ranks."""

from __future__ import annotations

import contextlib
import io
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.full_size import Row
from benchmarks.simulated_gpu import cudnn, runtime
from runner.diagnostics.host_syncs import counting_host_syncs
from runner.diagnostics.synthetic import TiledRandomWeights, one_step, synthetic_loop
from runner.distributed.devices import choose_device
from runner.distributed.shards import Shards
from runner.distributed.world import World
from runner.parallel.config import FSDP
from runner.plugin import MAIN, Manifest
from runner.train.loader import LoadedMicroBatch
from runner.train.loop import Loop
from runner.train.memory.estimate import Estimator


class _FakeWorld(World):
    """Rank 0 of many, all of which contribute the same values to collectives on the host."""

    def gather(self, value: Any, *, while_saving: bool = False) -> list[Any]:
        return [value] * self.size

    def sum_on_host(self, values: list[float]) -> list[float]:
        return [value * self.size for value in values]


class _UninitializedWeights:
    """Weights that are never written, so that 13 B of them take no time and no host memory."""

    def __init__(self, meta_tensors: Mapping[str, Tensor]) -> None:
        self.meta_tensors = meta_tensors

    def fill(self, targets: Shards) -> None:
        pass


def loop_of_rank_0(manifest: Manifest, *, real: bool) -> Loop:
    """Build the training loop. `real` says whether the GPU is real rather than simulated."""
    parallel, device = manifest.parallel, choose_device("cuda")
    if not real:
        cudnn.replace_operators()
    with _fake_peers(parallel.world_size), contextlib.redirect_stdout(io.StringIO()), _zeroing(enabled=real):
        world = _FakeWorld(device, 0, parallel.world_size, 0, parallel.processes_per_node)
        return synthetic_loop(manifest, world, TiledRandomWeights if real else _UninitializedWeights)


def step_as_rank_0(name: str, manifest: Manifest, gpu: int, *, real: bool) -> Row:
    """Run two steps, and measure the second."""
    loop = loop_of_rank_0(manifest, real=real)
    parallel, device = manifest.parallel, loop.world.device
    micro_batches = _largest_micro_batches(loop)
    with _attention_kernels(enabled=not manifest.train.compile) as attention:
        one_step(loop, micro_batches)
    torch.cuda.synchronize()
    began = time.monotonic()
    with counting_host_syncs(device) if real else runtime.counting_waits() as waits, _fsdp_traffic() as traffic:
        one_step(loop, micro_batches)
    torch.cuda.synchronize()
    seconds = time.monotonic() - began
    micro_batches_per_rank = -(-loop.loader.manifest.train.micro_batches // parallel.data_size)
    return Row(
        name=name,
        strategy=f"{parallel.type} on {parallel.world_size}",
        gpu=gpu,
        peak=torch.cuda.max_memory_allocated(),
        reserved=torch.cuda.max_memory_reserved(),
        estimate=Estimator().estimate(loop.loader.manifest).peak,
        waits=dict(waits),
        attention=sorted(attention),
        gathered=traffic["gathered"],
        least_gathered=_least_gathered(loop, len(micro_batches)),
        reduced=traffic["reduced"],
        seconds=seconds * micro_batches_per_rank / len(micro_batches) if real else None,
    )


def _least_gathered(loop: Loop, micro_batches: int) -> int:
    """Return the bytes of the main network in 16 bits, times how often FSDP's sharding has to gather it in a step."""
    if not isinstance(parallel := loop.loader.manifest.parallel, FSDP):
        return 0
    gathers = 1 if parallel.sharding == "gradients" else 2 * micro_batches
    return gathers * 2 * sum(meta.numel() for meta in loop.networks.meta_models[MAIN].parameters().values())


@contextlib.contextmanager
def _fake_peers(size: int) -> Iterator[None]:
    """Patch what building the strategies needs from other ranks. The fake process group outlives the block."""

    def ddp(*arguments: Any, **options: Any) -> DistributedDataParallel:
        # The fake group's all-reduce returns no result, and DDP needs one.
        (reducer := DistributedDataParallel(*arguments, **options)).register_comm_hook(None, noop_hook)
        return reducer

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(size))
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    with (
        mock.patch("runner.parallel.ddp.DistributedDataParallel", ddp),
        mock.patch("runner.parallel.fsdp.share_timeout"),
        mock.patch("runner.parallel.zero.share_timeout"),
    ):
        yield


def _zeroing(*, enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Unless enabled, leave new weights uninitialized on the host: untouched pages cost no time."""
    stand_in = SimpleNamespace(zeros=torch.empty, empty=torch.empty)
    return contextlib.nullcontext() if enabled else mock.patch("runner.models.materialize.torch", stand_in)


def _largest_micro_batches(loop: Loop) -> list[LoadedMicroBatch]:
    """Return at most two micro-batches, which is enough to show the memory of gradient accumulation."""
    manifest = loop.loader.manifest
    micro_batch = manifest.objective.largest_micro_batch(manifest)
    item = loop.loader._prepare(micro_batch, [0] * len(micro_batch.positions), is_padding=False)
    return [item._replace() for _ in range(2 if manifest.train.micro_batches > manifest.parallel.data_size else 1)]


@contextlib.contextmanager
def _attention_kernels(*, enabled: bool) -> Iterator[set[str]]:
    """Collect the backend that torch selects for each attention call."""
    found, attend = set[str](), F.scaled_dot_product_attention

    def recording(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **options: Any) -> Any:
        given: list[Any] = [query, key, value, attn_mask]
        if torch.is_autocast_enabled("cuda"):
            dtype = torch.get_autocast_dtype("cuda")
            given = [x.to(dtype) if x is not None and x.is_floating_point() else x for x in given]
        backend = torch.nn.attention.SDPBackend(torch._fused_sdp_choice(*given, *rest, **options))
        found.add(backend.name.removesuffix("_ATTENTION").lower())
        return attend(*given, *rest, **options)

    with mock.patch.object(F, "scaled_dot_product_attention", recording) if enabled else contextlib.nullcontext():
        yield found


@contextlib.contextmanager
def _fsdp_traffic() -> Iterator[Counter[str]]:
    """Count the unsharded bytes of FSDP's all-gathers and reduce-scatters."""
    traffic = Counter[str]()

    def counting(kind: Any, key: str, argument: str) -> Any:
        call = kind.__call__

        def counted(self: Any, **arguments: Any) -> Any:
            traffic[key] += arguments[argument].nbytes
            return call(self, **arguments)

        return mock.patch.object(kind, "__call__", counted)

    with (
        counting(_fsdp_collectives.DefaultAllGather, "gathered", "output_tensor"),
        counting(_fsdp_collectives.DefaultReduceScatter, "reduced", "input_tensor"),
    ):
        yield traffic
