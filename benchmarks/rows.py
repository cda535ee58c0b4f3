"""What the benchmark commands share: running one row, and reading a process's peak memory."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def print_row(row: Callable[..., Iterable[str]], *arguments: Any) -> None:
    """Call a row with a temporary folder and the arguments, and print each line as soon as it is yielded."""
    with tempfile.TemporaryDirectory(prefix="runner-benchmark-") as folder:
        for line in row(Path(folder), *arguments):
            print(line, flush=True)


def peak_rss(pid: int) -> int:
    """Return a process's peak resident memory in bytes, or 0 if it is a zombie."""
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) << 10 if found else 0
