"""Build and load the stub that replaces CUDA, and access its settings and counters. This must not import torch."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Literal

Variable = Literal["capacity", "device_count", "driver_version", "without_values", "launches", "stray_launches"]

_SOURCE = Path(__file__).with_name("stub.c")
_PACKAGES = Path(sysconfig.get_path("purelib"))
# torch's dependencies install most of the CUDA headers. The remaining few come with Triton.
_HEADERS = (_PACKAGES / "nvidia/cu13/include", _PACKAGES / "triton/backends/nvidia/include")
_ACTIVE_COUNTERS: list[Counter[str]] = []


def missing_part() -> str | None:
    """Return the reason why this installation cannot simulate a GPU, or None if it can."""
    if not (_HEADERS[0] / "driver_types.h").exists():
        return "the simulated GPU needs torch's build for CUDA 13 on Linux"
    return None


@cache
def stub() -> ctypes.CDLL:
    """Load the stub and return it. From then on, torch sees eight GPUs in this process."""
    if "torch" in sys.modules:
        raise RuntimeError("The simulated GPU must be loaded before torch is imported.")
    if reason := missing_part():
        raise RuntimeError(reason)
    library = ctypes.CDLL(str(_built()), ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(library, "simulated_on_wait").value = ctypes.cast(_on_wait, ctypes.c_void_p).value
    return library


def _built() -> Path:
    """Return the path of the compiled stub, compiling it first unless it is cached."""
    key = hashlib.sha256(_SOURCE.read_bytes() + (_HEADERS[0] / "driver_types.h").read_bytes()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "runner-simulated-gpu")
    if not (library := folder / f"{key}.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Build in a temporary folder and rename, because several processes may build at once.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            options = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{path}" for path in _HEADERS)]
            subprocess.run(["gcc", *options, _SOURCE, "-o", built := Path(scratch, "stub.so")], check=True)
            built.replace(library)
    return library


def variable(name: Variable) -> ctypes.c_long:
    """Return one of the stub's settings or counters. Read or set it through `.value`."""
    return ctypes.c_long.in_dll(stub(), f"simulated_{name}")


@contextlib.contextmanager
def counting_waits() -> Iterator[Counter[str]]:
    """Count the host-device synchronizations in the block, by the line of Python that caused each."""
    _ACTIVE_COUNTERS.append(waits := Counter[str]())
    try:
        yield waits
    finally:
        _ACTIVE_COUNTERS.pop()


def record_wait() -> None:
    """Count one host-device synchronization in every active `counting_waits` block."""
    for waits in _ACTIVE_COUNTERS:
        waits[_caller()] += 1


_on_wait = ctypes.CFUNCTYPE(None)(record_wait)


def _caller() -> str:
    """Return "file:line" of the innermost frame outside the simulator and torch. FSDP counts as outside torch."""
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if "/torch/distributed/fsdp/" in file or not (file.startswith(str(_SOURCE.parent)) or "/torch/" in file):
            root = _PACKAGES if file.startswith(str(_PACKAGES)) else _SOURCE.parents[2]
            return f"{os.path.relpath(file, root)}:{frame.f_lineno}"
        frame = frame.f_back
    return "autograd"
