"""Whether this machine can train, store runs, and reach each launcher. Every finding has its remedy."""

from __future__ import annotations

import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

from runner.errors import RunnerError, UserError
from runner.launch.docker import Refused, docker
from runner.launch.slurm import slurm
from runner.runs.store import Store

_TORCH = "import torch as t; print(t.__version__, *map(t.cuda.get_device_name, range(t.cuda.device_count())), sep='|')"


class Finding(NamedTuple):
    topic: str
    fine: bool
    text: str
    needed_for: str
    """Empty for what every run needs."""


def examine(store: Store) -> list[Finding]:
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


def _devices() -> str:
    done = subprocess.run([sys.executable, "-P", "-c", _TORCH], capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"torch does not start ({done.stderr.strip().rpartition(chr(10))[2]}). Install runner again.")
    version, *gpus = done.stdout.strip().splitlines()[-1].split("|")
    if not gpus and shutil.which("nvidia-smi"):
        raise UserError(f"torch {version} sees no GPU. Check CUDA_VISIBLE_DEVICES, and that the driver fits its CUDA.")
    return f"torch {version}, with {', '.join(gpus) or 'no GPU: runs use the CPU'}"


def _store(store: Store) -> str:
    existed, probe = store.folder.exists() if store.folder.is_local else True, store.folder / f".{secrets.token_hex(8)}"
    try:
        exclusive = probe.create_json(1) and not probe.create_json(2)
        free = f", {shutil.disk_usage(store.folder.uri).free / 2**30:.0f} GiB free" if probe.is_local else ""
        (probe if existed else store.folder).remove()
    except Exception as error:  # Each store's library has errors of its own.
        raise UserError(f"{store.folder} cannot be written ({error}). Check its keys, or use --runs.") from error
    if not exclusive:
        raise UserError(f"{store.folder} lets two writers create one file. Use a disk, or S3 with conditional writes.")
    return f"{store.folder}{free}"


def _compiler() -> str:
    if not (found := shutil.which("g++") or shutil.which("clang++")):
        raise UserError("There is no C++ compiler on the PATH: install g++.")
    return found


def _docker() -> str:
    engine = docker("version", "--format", "{{.Server.Version}}")
    try:
        return f"engine {engine}, compose {docker('compose', 'version', '--short')}"
    except Refused:
        raise UserError("Docker Compose is not installed: add its plugin, version 2 or later.") from None


def _kubernetes() -> str:
    from runner.launch.kubernetes.cluster import Cluster

    cluster = Cluster(None, None)
    cluster.job("runner-doctor")
    return f'{cluster.server}, namespace "{cluster.namespace}"'


def _slurm() -> str:
    return f"partitions {', '.join(slurm('sinfo', '--noheader', '--format=%P').split())}"
