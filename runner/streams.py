"""Standard output and error that outlive their reader."""

from __future__ import annotations

import errno
import io
import sys
from typing import Any


class _Stream(io.FileIO):
    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        # On a file, EIO is a real failure.
        self._reader_gone = (errno.EPIPE, errno.EIO) if self.isatty() else (errno.EPIPE,)

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in self._reader_gone:
                raise
            return len(data)


def ignore_closed_output() -> None:
    """Discard output once its pipe or terminal has closed, so that the exit code stays that of the work."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
            buffered = io.BufferedWriter(_Stream(stream.fileno()))
            setattr(sys, name, io.TextIOWrapper(buffered, stream.encoding, "backslashreplace", line_buffering=True))
