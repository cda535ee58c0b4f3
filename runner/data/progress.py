"""Progress lines for work that may take hours."""

import sys
import time

_INTERVAL_SECONDS = 10


class Progress:
    """Prints the count, the rate and the remaining time to stderr, at most every 10 seconds."""

    def __init__(self, verb: str, unit: str, total: int | None = None) -> None:
        self._verb, self._unit, self._total, self._done = verb, unit, total, 0
        self._start = self._last_print = time.monotonic()

    def add(self, count: int) -> None:
        self._done += count
        if (now := time.monotonic()) - self._last_print >= _INTERVAL_SECONDS:
            self._last_print, rate = now, self._done / (now - self._start)
            of = "" if self._total is None else f" of {self._total:,}"
            left = "" if self._total is None else f", {(self._total - self._done) / rate / 60:.1f} minutes left"
            unit = self._unit.removesuffix("s") if (self._total or self._done) == 1 else self._unit
            print(f"{self._verb} {self._done:,}{of} {unit}, {rate:,.1f} per second{left}.", file=sys.stderr)
