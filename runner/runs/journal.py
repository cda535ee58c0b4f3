"""Append-only text logs for stores that cannot append to a file.

A journal is a folder of numbered parts. Only the last part is ever rewritten, and a new one starts when it is full.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from runner.runs.attempt import Attempt
from runner.storage import Location

PART_BYTES = 64 << 10
"""The size from which a part counts as full. It can be much larger, because one flush never spans two parts."""
CHUNK_BYTES = 1 << 20
_MAX_PARALLEL_READS = 16


def _is_part(name: str) -> bool:
    return name.partition(".")[0].isdecimal()


def _parts(folder: Location) -> list[str]:
    return list(filter(_is_part, folder.names()))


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

    def extend(self, lines: Iterable[str]) -> None:
        """Append any number of lines, writing each part as soon as it is large enough."""
        for line in lines:
            self.append(line)
            if len(self._text) >= CHUNK_BYTES:
                self.flush()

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

    def new_lines(self) -> Iterator[str]:
        """Yield the lines that were written since the last call."""
        for lines in self.new_batches():
            yield from lines

    def new_batches(self) -> Iterator[list[str]]:
        """Yield the new lines of each part in turn. If the caller stops early, the next call continues from there."""
        for part in _parts(self._folder):
            if part >= self._part:
                text = (self._folder / part).read()
                new = text[self._offset if part == self._part else 0 :]
                self._part, self._offset = part, len(text)
                yield new.decode(errors="replace").split("\n")[:-1]


class Chunk(NamedTuple):
    """The lines of a part that start within `CHUNK_BYTES` of `start`, as of when the part had `size` bytes."""

    part: Location
    start: int
    size: int

    def read(self) -> bytes:
        end = min(self.start + CHUNK_BYTES, self.size)
        text = self._read_range(max(0, self.start - 1), end)
        if self.start:
            text = text.partition(b"\n")[2]
        while text and not text.endswith(b"\n") and end < self.size:
            start, end = end, min(end + PART_BYTES, self.size)
            text += b"".join(self._read_range(start, end).partition(b"\n")[:2])
        return text[: text.rfind(b"\n") + 1]

    def _read_range(self, start: int, end: int) -> bytes:
        if not self.part.is_local:
            return self.part.fs.cat_file(self.part.uri, start=start, end=end)
        with self.part.open() as file:
            file.seek(start)
            return file.read(end - start)


def chunks_of(folder: Location) -> list[Chunk]:
    """Cut a journal, as it is now, into chunks that can be read in any order."""
    parts = sorted((name, size) for name, size in folder.sizes().items() if _is_part(name))
    return [Chunk(folder / name, start, size) for name, size in parts for start in range(0, size, CHUNK_BYTES)]


def read_chunks(chunks: Sequence[Chunk]) -> Iterator[bytes]:
    """Yield the text of each chunk. The longer the caller keeps reading, the more remote ones are fetched at a time."""
    done = 0
    while batch := chunks[done : done + min(max(done, 1), _MAX_PARALLEL_READS)]:
        if len(batch) == 1 or batch[0].part.is_local:
            yield from map(Chunk.read, batch)
        else:
            with ThreadPoolExecutor(len(batch)) as pool:
                texts = list(pool.map(Chunk.read, batch))
            yield from texts
        done += len(batch)


class LogReader:
    """Reads the logs of all nodes of an attempt incrementally."""

    def __init__(self, attempt: Attempt) -> None:
        self._folder = attempt.folder / "logs"
        self._nodes: dict[int, JournalReader] = {}

    def new_lines(self) -> Iterator[str]:
        """Yield the lines written since the last call. Lines of nodes other than node 0 get a `[node K]` prefix."""
        for node in filter(str.isdecimal, self._folder.names()):
            self._nodes.setdefault(int(node), JournalReader(self._folder / node))
        for number, reader in sorted(self._nodes.items()):
            for line in reader.new_lines():
                yield f"[node {number}] {line}" if number else line
