"""Command lines of the processes that runner starts. The agent runs them, and `--dry-run` prints them."""

import sys
from dataclasses import dataclass

from runner.plugin import Manifest


@dataclass(frozen=True)
class RendezvousEndpoint:
    """The address at which the nodes' torchrun processes connect. A single node uses the defaults."""

    node_rank: int = 0
    master: str = "127.0.0.1"
    port: int = 0
    master_address: str | None = None
    """The IP address that `master` resolves to on the other nodes. On node 0 it may resolve to a loopback address."""


def module_command(module: str, *arguments: str) -> list[str]:
    """Return the command line that runs `module` in this Python interpreter."""
    # -P keeps a folder in the user's working directory from shadowing a package.
    return [sys.executable, "-P", "-m", module, *arguments]


def torchrun_command(manifest: Manifest, scratch: str, endpoint: RendezvousEndpoint) -> list[str]:
    """Return one node's torchrun command line. The caller appends the worker's command line."""
    parallel = manifest.parallel
    options = ["--standalone", "--local-addr=127.0.0.1"]
    if parallel.nodes > 1:
        options = [f"--nnodes={parallel.nodes}", f"--node-rank={endpoint.node_rank}"]
        options += [f"--master-addr={endpoint.master}", f"--master-port={endpoint.port}"]
        options += [f"--rdzv-conf=timeout={round(60 * manifest.launch.join_minutes) + 120}"]
    processes = f"--nproc-per-node={parallel.processes_per_node}"
    return module_command("runner.agent.torchrun", scratch, *options, processes, "--no-python")
