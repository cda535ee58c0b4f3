"""Keeps `runner gc` and the cache's other users apart.

Each side writes its lease before it looks for the other's, so at least one of them sees the other. A user then waits,
and `gc` leaves the cache alone.
"""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator

from runner.processes import known_dead, repeating, this_process
from runner.runs.attempt import HEARTBEAT_SECONDS, STALE_SECONDS
from runner.storage import Location

_FOLDER = "leases"


@contextlib.contextmanager
def using(cache: Location) -> Iterator[None]:
    """Around work on the cache that no run has recorded."""
    with contextlib.ExitStack() as stack:
        # Who may not write can still read what is cached.
        with contextlib.suppress(OSError):
            is_held = stack.enter_context(_lease(cache, "use"))
            while is_held("gc"):
                time.sleep(0.5)
        yield


@contextlib.contextmanager
def collecting(cache: Location) -> Iterator[bool]:
    """Gives whether anyone is `using` the cache."""
    with _lease(cache, "gc") as is_held:
        yield is_held("use")


@contextlib.contextmanager
def _lease(cache: Location, kind: str) -> Iterator[Callable[[str], bool]]:
    own = cache / _FOLDER / f"{kind}-{secrets.token_hex(8)}"

    def renew() -> None:
        own.write_json(this_process())

    def is_held(other_kind: str) -> bool:
        others = [own.parent / name for name in own.parent.names() if name.startswith(f"{other_kind}-")]
        return any(_is_live(other, own) for other in others)

    renew()
    try:
        with repeating(renew, HEARTBEAT_SECONDS):
            yield is_held
    finally:
        with contextlib.suppress(OSError):
            own.remove()


def _is_live(lease: Location, own: Location) -> bool:
    """By the store's clock. One that has lapsed is removed."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        holder = lease.read_json()
        if holder and not known_dead(holder) and own.modified() - lease.modified() <= STALE_SECONDS:
            return True
    lease.remove()
    return False
