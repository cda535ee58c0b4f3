"""Lease files that keep `runner gc` from running while another command uses the cache.

Each side writes its own lease before it looks for the other's, so at least one of them sees the conflict. A user of the
cache then waits, whereas `gc` skips the cache.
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
    """Hold a lease during cache work that no run has recorded. First wait for any running `gc` to finish."""
    with contextlib.ExitStack() as stack:
        # Without write permission there is no lease, but the cache can still be read.
        with contextlib.suppress(OSError):
            is_held = stack.enter_context(_lease(cache, "use"))
            while is_held("gc"):
                time.sleep(0.5)
        yield


@contextlib.contextmanager
def collecting(cache: Location) -> Iterator[bool]:
    """Hold the `gc` lease, and yield whether another command is `using` the cache."""
    with _lease(cache, "gc") as is_held:
        yield is_held("use")


@contextlib.contextmanager
def _lease(cache: Location, kind: str) -> Iterator[Callable[[str], bool]]:
    """Hold and renew a lease, and yield a function that tells whether a lease of a given kind is held."""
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
    """Return whether a lease is still held, and delete it if not.

    Its age is measured against our own lease, so that only the store's clock matters.
    """
    with contextlib.suppress(FileNotFoundError, ValueError):
        holder = lease.read_json()
        if holder and not known_dead(holder) and own.modified() - lease.modified() <= STALE_SECONDS:
            return True
    lease.remove()
    return False
