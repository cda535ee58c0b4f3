"""Standard output and error streams that tolerate a closed pipe or terminal."""

from __future__ import annotations

import errno
import io
import sys
from typing import Any


class _Stream(io.FileIO):
    """A raw output stream that drops writes once nobody is reading."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        # EIO means that the reader is gone only on a terminal. On a file it is a real I/O error.
        self._reader_gone = (errno.EPIPE, errno.EIO) if self.isatty() else (errno.EPIPE,)

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in self._reader_gone:
                raise
            return len(data)


def ignore_closed_output() -> None:
    """Discard output after its pipe or terminal closes, so that a failed print cannot change the exit code."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
            buffered = io.BufferedWriter(_Stream(stream.fileno()))
            setattr(sys, name, io.TextIOWrapper(buffered, stream.encoding, "backslashreplace", line_buffering=True))
