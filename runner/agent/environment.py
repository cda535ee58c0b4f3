"""The environment variables that a node's workers start with."""

import os

from runner.agent.network import interface_toward
from runner.launch.commands import RendezvousEndpoint
from runner.launch.hub_cache import hub_variables
from runner.plugin import Manifest
from runner.processes import PARENT_VARIABLE
from runner.storage import Location

MAX_THREADS = 8
"""Limit on a worker's default thread count. More threads slow small operations down, and sit idle beside a GPU."""


def worker_environment(manifest: Manifest, endpoint: RendezvousEndpoint) -> dict[str, str]:
    """Return the workers' environment.

    From lowest to highest priority: runner's defaults, this process's environment, `launch.env`, runner's overrides.
    """
    parallel = manifest.parallel
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees all of its host's cores, so the launcher sets RUNNER_CPUS to the container's share.
    cores = int(float(os.environ.get("RUNNER_CPUS", cores)))
    defaults = {"OMP_NUM_THREADS": str(max(1, min(MAX_THREADS, cores // parallel.processes_per_node)))}
    master = "127.0.0.1" if parallel.nodes == 1 else endpoint.master_address
    if interface := master and interface_toward(master):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    overrides = {
        PARENT_VARIABLE: str(os.getpid()),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(manifest.launch.grace_seconds),
    }
    if manifest.launch.hub_cache:
        overrides |= hub_variables(Location.of(manifest.launch.hub_cache))
    if parallel.threads != "auto":
        overrides |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(parallel.threads))
    return {**defaults, **os.environ, **manifest.launch.env, **overrides}
