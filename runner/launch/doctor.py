"""`runner doctor`: checks that this machine can train, store runs and reach each launcher, and suggests fixes."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

from runner.errors import RunnerError, UserError
from runner.launch.commands import module_command
from runner.launch.docker import compose_version, docker
from runner.launch.slurm import slurm
from runner.processes import PARENT_VARIABLE
from runner.remote import StoreError
from runner.runs.probe import require_usable
from runner.runs.store import Store

_TORCH_PROBE = """
import torch
from runner.distributed.devices import usable_gpus
print(torch.__version__, *map(torch.cuda.get_device_name, range(usable_gpus())), sep="|")
"""


class Finding(NamedTuple):
    """The result of one check."""

    topic: str
    fine: bool
    text: str
    needed_for: str
    """The feature that requires this check to pass. Empty if every run does."""


def examine(store: Store) -> list[Finding]:
    """Run all checks, and return one finding for each."""
    checks: dict[str, tuple[Callable[[], str], str]] = {
        "devices": (_devices, ""),
        "store": (lambda: _store(store), ""),
        "compiler": (_compiler, "train.compile"),
        "docker": (_docker, "--on compose, and building images"),
        "kubernetes": (_kubernetes, "--on kubernetes"),
        "slurm": (_slurm, "--on slurm"),
    }
    findings = []
    for topic, (check, needed_for) in checks.items():
        try:
            findings.append(Finding(topic, True, check(), needed_for))
        except RunnerError as error:
            findings.append(Finding(topic, False, str(error), needed_for))
    return findings


def check_training() -> bool:
    """Run `runner.diagnostics`, which prints its own results. Return whether all of its checks pass."""
    sys.stdout.flush()
    environment = {**os.environ, PARENT_VARIABLE: str(os.getpid())}
    if (code := subprocess.run(module_command("runner.diagnostics"), env=environment, check=False).returncode) < 0:
        print(f"WRONG   the checks were killed by signal {-code}")
    return code == 0


def _devices() -> str:
    done = subprocess.run([sys.executable, "-P", "-c", _TORCH_PROBE], capture_output=True, text=True, check=False)
    if done.returncode:
        kind, _, reason = (last := done.stderr.strip().rpartition("\n")[2]).partition(": ")
        raise UserError(
            reason if kind.endswith("UserError") else f"torch does not start ({last}). Install runner again."
        )
    version, *gpus = done.stdout.strip().splitlines()[-1].split("|")
    if not gpus and shutil.which("nvidia-smi"):
        raise UserError(
            f"torch {version} sees no GPU. Check CUDA_VISIBLE_DEVICES, and that the driver supports its CUDA version."
        )
    return f"torch {version}, with {', '.join(gpus) or 'no GPU: runs use the CPU'}"


def _store(store: Store) -> str:
    is_new = store.folder.is_local and not store.folder.exists()
    try:
        require_usable(store.folder, thorough=True)
    except StoreError as error:
        raise UserError(f"{error} Check its endpoint and keys, or use --runs.") from error
    free = f", {shutil.disk_usage(store.folder.uri).free / 2**30:.0f} GiB free" if store.folder.is_local else ""
    if is_new:
        with contextlib.suppress(OSError):
            os.rmdir(store.folder.uri)
    return f"{store.folder}{free}"


def _compiler() -> str:
    if not (found := shutil.which("g++") or shutil.which("clang++")):
        raise UserError("There is no C++ compiler on the PATH: install g++.")
    return found


def _docker() -> str:
    engine = docker("version", "--format", "{{.Server.Version}}")
    return f"engine {engine}, compose {compose_version()}"


def _kubernetes() -> str:
    from runner.launch.kubernetes.cluster import Cluster

    try:
        cluster = Cluster(None, None)
    except ModuleNotFoundError as error:
        raise UserError(f"The package {error.name} is not installed. Run: pip install {error.name}") from error
    cluster.job("runner-doctor")
    return f'{cluster.server}, namespace "{cluster.namespace}"'


def _slurm() -> str:
    return f"partitions {', '.join(slurm('sinfo', '--noheader', '--format=%P').split())}"
