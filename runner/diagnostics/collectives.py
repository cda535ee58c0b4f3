"""Checks the collectives that the strategies use, across all of this machine's devices.

`collectives` starts this module under torchrun, and each rank runs `_main`.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from runner.diagnostics.results import Result
from runner.distributed.world import World
from runner.launch.commands import module_command
from runner.plugin import ParallelSpec

_TIMEOUT_SECONDS = 180
_NUMEL = 1 << 22
"""The number of values that each rank sends to each rank."""
_ADVICE = "Run again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 helps, turn off PCIe ACS or the IOMMU."


def process_count(device: torch.device) -> int:
    """Return the number of ranks to check with: one per GPU, or two on a CPU."""
    return torch.cuda.device_count() if device.type == "cuda" else 2


def collectives(device: torch.device, manifests: Path, *, tiny: bool) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        result_file, options = Path(folder, "answer.json"), ["--standalone", "--local-addr=127.0.0.1", "--no-python"]
        command = module_command("torch.distributed.run", *options, f"--nproc-per-node={process_count(device)}")
        command += module_command(__name__, device.type, str(result_file))
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen(command, env={"GLOO_SOCKET_IFNAME": "lo", **os.environ}, **output) as ranks:  # type: ignore[call-overload]
            try:
                log = ranks.communicate(timeout=_TIMEOUT_SECONDS)[0]
            except subprocess.TimeoutExpired:
                # torchrun forwards the signal to its workers, and kills those that do not exit.
                ranks.terminate()
                log = f"{ranks.communicate()[0]}\nThe ranks hung for {_TIMEOUT_SECONDS} s."
        if result_file.exists():
            yield from (Result(*result) for result in json.loads(result_file.read_text()))
        else:
            yield Result("WRONG", f"the collectives failed. {_ADVICE * (device.type == 'cuda')}\n{log.strip()}")


def _check(world: World) -> Iterator[Result]:
    size, where = world.size, f"over {dist.get_backend()} on {world.size} ranks"
    ranks = torch.arange(size, device=world.device, dtype=torch.float32)[:, None]
    pattern = torch.arange(_NUMEL, device=world.device) % 251
    # Row i is what this rank sends to rank i. The values are small integers, so their sums are exact in float32.
    local = pattern + 7 * world.rank + 64 * ranks
    summed = size * (pattern + 64 * ranks) + 7 * ranks.sum()
    reduced, gathered, exchanged, scattered = (
        local.clone(),
        torch.empty_like(local),
        torch.empty_like(local),
        local[0].clone(),
    )
    dist.all_reduce(reduced)
    dist.all_gather_into_tensor(gathered.view(-1), local[0])
    dist.reduce_scatter_tensor(scattered, local.view(-1))
    dist.all_to_all_single(exchanged, local)
    cases = {
        "all-reduce": (reduced, summed),
        "all-gather": (gathered, pattern + 7 * ranks),
        "reduce-scatter": (scattered, summed[world.rank]),
        "all-to-all": (exchanged, pattern + 7 * ranks + 64 * world.rank),
    }
    for name, (result, expected) in cases.items():
        wrong = [rank for rank, same in enumerate(world.gather(torch.equal(result, expected))) if not same]
        yield Result.of(not wrong, f"{name} {where}{f' is wrong on ranks {wrong}' if wrong else ''}")
    if size > 1:
        start, rounds = time.monotonic(), 5
        for _ in range(rounds):
            dist.all_reduce(reduced)
        reduced[0, 0].item()
        bytes_moved = rounds * reduced.nbytes * 2 * (size - 1) / size
        yield Result(
            "ok", f"all-reduce has a bus bandwidth of {bytes_moved / (time.monotonic() - start) / 1e9:.3g} GB/s"
        )


def _main(device_type: str, result_file: str) -> None:
    # With FSDP's config, a process group is created even for one rank.
    world = World.join(ParallelSpec.of("fsdp", device=device_type))
    results = list(_check(world))
    if world.is_main:
        Path(result_file).write_text(json.dumps(results))
    world.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
