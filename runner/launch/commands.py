"""The command lines and the environment of the processes that we start."""

import os
import sys

from runner.manifest.schema import Manifest


def module_command(module: str, *arguments: str) -> list[str]:
    # -P: a folder in the user's working directory must not stand in for a package.
    return [sys.executable, "-P", "-m", module, *arguments]


def torchrun_command(manifest: Manifest, scratch: str) -> list[str]:
    """The worker's own command line follows this."""
    processes = f"--nproc-per-node={manifest.parallel.processes_per_node}"
    options = ["--standalone", "--local-addr=127.0.0.1", processes, "--no-python"]
    return module_command("runner.launch.torchrun", scratch, *options)


def worker_environment(manifest: Manifest) -> dict[str, str]:
    parallel = manifest.parallel
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # More threads than this slow the small operations down, and on a GPU they only wait.
    defaults = {"OMP_NUM_THREADS": str(max(1, min(8, cores // parallel.processes_per_node)))}
    if parallel.nodes == 1:
        # gloo would otherwise use whatever the host's name resolves to, if it does.
        defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    ours = {
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(manifest.launch.grace_seconds),
    }
    if parallel.threads != "auto":
        ours |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(parallel.threads))
    return {**defaults, **os.environ, **manifest.launch.env, **ours}
