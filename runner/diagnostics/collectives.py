"""Checks the collectives that the strategies use, between all devices of this machine. Its ranks run under torchrun."""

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
_VALUES = 1 << 22
"""For each rank."""
_ADVICE = "Run again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 helps, turn off PCIe ACS or the IOMMU."


def process_count(device: torch.device) -> int:
    return torch.cuda.device_count() if device.type == "cuda" else 2


def collectives(device: torch.device, manifests: Path, *, tiny: bool) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        answer, options = Path(folder, "answer.json"), ["--standalone", "--local-addr=127.0.0.1", "--no-python"]
        command = module_command("torch.distributed.run", *options, f"--nproc-per-node={process_count(device)}")
        command += module_command(__name__, device.type, str(answer))
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen(command, env={"GLOO_SOCKET_IFNAME": "lo", **os.environ}, **output) as ranks:  # type: ignore[call-overload]
            try:
                said = ranks.communicate(timeout=_TIMEOUT_SECONDS)[0]
            except subprocess.TimeoutExpired:
                # torchrun passes this on to its workers, and kills those that stay.
                ranks.terminate()
                said = f"{ranks.communicate()[0]}\nThey hung for {_TIMEOUT_SECONDS} s."
        if answer.exists():
            yield from (Result(*result) for result in json.loads(answer.read_text()))
        else:
            yield Result("WRONG", f"the collectives failed. {_ADVICE * (device.type == 'cuda')}\n{said.strip()}")


def _check(world: World) -> Iterator[Result]:
    size, where = world.size, f"over {dist.get_backend()} on {world.size} ranks"
    ranks = torch.arange(size, device=world.device, dtype=torch.float32)[:, None]
    pattern = torch.arange(_VALUES, device=world.device) % 251
    # Row i is what this rank has for rank i. All sums of these are exact in float32.
    own = pattern + 7 * world.rank + 64 * ranks
    summed = size * (pattern + 64 * ranks) + 7 * ranks.sum()
    reduced, gathered, traded, scattered = own.clone(), torch.empty_like(own), torch.empty_like(own), own[0].clone()
    dist.all_reduce(reduced)
    dist.all_gather_into_tensor(gathered.view(-1), own[0])
    dist.reduce_scatter_tensor(scattered, own.view(-1))
    dist.all_to_all_single(traded, own)
    found = {
        "all-reduce": (reduced, summed),
        "all-gather": (gathered, pattern + 7 * ranks),
        "reduce-scatter": (scattered, summed[world.rank]),
        "all-to-all": (traded, pattern + 7 * ranks + 64 * world.rank),
    }
    for name, (result, expected) in found.items():
        wrong = [rank for rank, same in enumerate(world.gather(torch.equal(result, expected))) if not same]
        yield Result.of(not wrong, f"{name} {where}{f' is wrong on ranks {wrong}' if wrong else ''}")
    if size > 1:
        began, rounds = time.monotonic(), 5
        for _ in range(rounds):
            dist.all_reduce(reduced)
        reduced[0, 0].item()
        moved = rounds * reduced.nbytes * 2 * (size - 1) / size
        yield Result("ok", f"all-reduce has a bus bandwidth of {moved / (time.monotonic() - began) / 1e9:.3g} GB/s")


def _main(device_type: str, answer: str) -> None:
    # FSDP's spec asks for a process group even on one rank.
    world = World.join(ParallelSpec.of("fsdp", device=device_type))
    results = list(_check(world))
    if world.is_main:
        Path(answer).write_text(json.dumps(results))
    world.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
