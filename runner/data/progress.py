"""A line now and then, for work that may take hours."""

import sys
import time

_SECONDS = 10


class Progress:
    def __init__(self, verb: str, things: str, total: int | None = None) -> None:
        self._verb, self._things, self._total, self._done = verb, things, total, 0
        self._began = self._said = time.monotonic()

    def add(self, count: int) -> None:
        self._done += count
        if (now := time.monotonic()) - self._said >= _SECONDS:
            self._said, rate = now, self._done / (now - self._began)
            of = "" if self._total is None else f" of {self._total:,}"
            left = "" if self._total is None else f", {(self._total - self._done) / rate / 60:.1f} minutes left"
            print(f"{self._verb} {self._done:,}{of} {self._things}, {rate:,.1f} a second{left}.", file=sys.stderr)
