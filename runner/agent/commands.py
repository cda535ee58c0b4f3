"""TODO(docstring)."""

import os
from dataclasses import dataclass

from runner.agent.network import interface_towards
from runner.launch.commands import module_command
from runner.launch.hub_cache import hub_variables
from runner.plugin import Manifest
from runner.processes import PARENT_VARIABLE
from runner.storage import Location

MOST_THREADS = 8
"""More slow the small operations down, and beside a GPU they only wait."""


@dataclass(frozen=True)
class RendezvousEndpoint:
    """Where the nodes' torchruns meet. A single node needs none."""

    node_rank: int = 0
    master: str = "127.0.0.1"
    port: int = 0
    master_address: str | None = None
    """What `master` resolves to on the other nodes. On node 0 itself it may resolve to a loopback address."""


def torchrun_command(manifest: Manifest, scratch: str, meeting: RendezvousEndpoint) -> list[str]:
    """The worker's own command line follows this."""
    parallel = manifest.parallel
    options = ["--standalone", "--local-addr=127.0.0.1"]
    if parallel.nodes > 1:
        options = [f"--nnodes={parallel.nodes}", f"--node-rank={meeting.node_rank}"]
        options += [f"--master-addr={meeting.master}", f"--master-port={meeting.port}"]
        options += [f"--rdzv-conf=timeout={round(60 * manifest.launch.join_minutes) + 120}"]
    processes = f"--nproc-per-node={parallel.processes_per_node}"
    return module_command("runner.agent.torchrun", scratch, *options, processes, "--no-python")


def worker_environment(manifest: Manifest, meeting: RendezvousEndpoint) -> dict[str, str]:
    parallel = manifest.parallel
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees all of its host's cores, so its launcher says how many are its own.
    cores = int(float(os.environ.get("RUNNER_CPUS", cores)))
    defaults = {"OMP_NUM_THREADS": str(max(1, min(MOST_THREADS, cores // parallel.processes_per_node)))}
    master = "127.0.0.1" if parallel.nodes == 1 else meeting.master_address
    if interface := master and interface_towards(master):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    ours = {
        PARENT_VARIABLE: str(os.getpid()),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(manifest.launch.grace_seconds),
    }
    if manifest.launch.hub_cache:
        ours |= hub_variables(Location.of(manifest.launch.hub_cache))
    if parallel.threads != "auto":
        ours |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(parallel.threads))
    return {**defaults, **os.environ, **manifest.launch.env, **ours}
