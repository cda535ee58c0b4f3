"""Counts how often the host waits for the device."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _HostReads(TorchDispatchMode):
    def __init__(self, found: Counter[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operation.overloadpacket.__name__ in ("_local_scalar_dense", "is_nonzero", "nonzero", "masked_select"):
            self._found[str(operation)] += 1
        return operation(*arguments, **(keywords or {}))


@contextlib.contextmanager
def counting_waits(device: torch.device) -> Iterator[Counter[str]]:
    """By the line that waits. On a CPU it counts the operations that would wait on a GPU."""
    found = Counter[str]()
    if device.type == "cpu":
        with _HostReads(found):
            yield found
        return
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found.update(f"{each.filename}:{each.lineno}" for each in seen if "called a synchronizing" in str(each.message))
