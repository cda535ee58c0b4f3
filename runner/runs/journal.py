"""Append-only text logs for stores that cannot append to a file.

A journal is a folder of numbered parts. Only the last part is ever rewritten, and a new one starts when it is full.
"""

import threading
from collections.abc import Iterator

from runner.runs.attempt import Attempt
from runner.storage import Location

PART_BYTES = 64 << 10


def _parts(folder: Location) -> list[str]:
    return [name for name in folder.names() if name.partition(".")[0].isdecimal()]


class Journal:
    """The writer of a journal. There may be only one at a time, and it starts a new part after any existing ones."""

    def __init__(self, folder: Location, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix
        self._part = len(_parts(folder)) + 1
        self._text = bytearray()
        self._written = 0
        self._appending, self._flushing = threading.Lock(), threading.Lock()

    def append(self, line: str) -> None:
        """Buffer a line until the next `flush`. This is thread-safe."""
        with self._appending:
            self._text += line.encode(errors="replace") + b"\n"

    def flush(self, *, durable: bool = False) -> None:
        """Write the buffered lines to the store."""
        with self._flushing:
            with self._appending:
                text = bytes(self._text)
            if len(text) == self._written and not (durable and text):
                return
            full = len(text) >= PART_BYTES
            (self._folder / f"{self._part:08d}{self._suffix}").write(text, durable=durable or full)
            self._written = len(text)
            if full:
                with self._appending:
                    del self._text[: len(text)]
                self._part, self._written = self._part + 1, 0


class JournalReader:
    """Reads a journal incrementally."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._part, self._offset = "", 0

    def new_lines(self) -> list[str]:
        """Return the lines that were written since the last call."""
        lines: list[str] = []
        for part in _parts(self._folder):
            if part >= self._part:
                text = (self._folder / part).read()
                lines += text[self._offset if part == self._part else 0 :].decode(errors="replace").split("\n")[:-1]
                self._part, self._offset = part, len(text)
        return lines


def lines_backwards(folder: Location) -> Iterator[str]:
    """Yield a journal's lines from last to first, reading parts only as needed."""
    for part in reversed(_parts(folder)):
        yield from reversed((folder / part).read().decode(errors="replace").split("\n")[:-1])


class LogReader:
    """Reads the logs of all nodes of an attempt incrementally."""

    def __init__(self, attempt: Attempt) -> None:
        self._folder = attempt.folder / "logs"
        self._nodes: dict[int, JournalReader] = {}

    def new_lines(self) -> list[str]:
        """Return the lines written since the last call. Lines of nodes other than node 0 get a `[node K]` prefix."""
        for node in filter(str.isdecimal, self._folder.names()):
            self._nodes.setdefault(int(node), JournalReader(self._folder / node))
        readers = sorted(self._nodes.items())
        return [f"[node {node}] {line}" if node else line for node, reader in readers for line in reader.new_lines()]
