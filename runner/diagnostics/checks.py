"""The list of checks, and the function that runs them."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from runner.diagnostics.collectives import collectives
from runner.diagnostics.formats import formats
from runner.diagnostics.launches import resume
from runner.diagnostics.results import Result
from runner.errors import RunnerError
from runner.shipped import shipped

CHECKS = {check.__name__: check for check in (formats, collectives, resume)}


def run_checks(names: Iterable[str], device: torch.device, *, tiny: bool) -> Iterator[Result]:
    """Run the named checks in order. A check that raises counts as failed, and the others still run."""
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        for manifest in ("tts_stage1.toml", "tts_stage2.toml"):
            Path(folder, manifest).write_text(shipped(f"manifests/{manifest}"), "utf-8")
        for name in names:
            try:
                yield from CHECKS[name](device, Path(folder), tiny=tiny)
            except RunnerError as error:
                yield Result("WRONG", f"{name}: {error}")
            except Exception as error:  # Drivers, compilers and kernels raise all kinds of exceptions.
                yield Result("WRONG", f"{name}: {type(error).__name__}: {str(error).strip()}")
