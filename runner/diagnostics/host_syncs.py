"""Counts host syncs: the places where the CPU has to wait for the GPU."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _HostReads(TorchDispatchMode):
    """Counts the operators that would cause a host sync on a GPU."""

    def __init__(self, syncs: Counter[str]) -> None:
        super().__init__()
        self._syncs = syncs

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operation.overloadpacket.__name__ in ("_local_scalar_dense", "is_nonzero", "nonzero", "masked_select"):
            self._syncs[str(operation)] += 1
        return operation(*arguments, **(keywords or {}))


@contextlib.contextmanager
def counting_host_syncs(device: torch.device) -> Iterator[Counter[str]]:
    """Count the syncs inside the block by source line. On a CPU, count by operator what would sync on a GPU."""
    syncs = Counter[str]()
    if device.type == "cpu":
        with _HostReads(syncs):
            yield syncs
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs.update(
        f"{warning.filename}:{warning.lineno}" for warning in caught if "called a synchronizing" in str(warning.message)
    )
