"""Finds and frees what no run in the store needs: cache entries, and what interrupted work has left in runs.

Files are listed before the runs are asked what they need. So whatever a live run writes meanwhile is never a candidate.
Only files with names of ours are touched.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from runner.errors import UserError
from runner.processes import known_dead
from runner.runs import leases
from runner.runs.attempt import Attempt
from runner.runs.cache_needs import CacheNeeds, InUse
from runner.runs.checkpoints import COMMIT, step_folder, writer_of
from runner.runs.dependents import dependents
from runner.runs.run import ROLLED_BACK, Run
from runner.runs.store import Store
from runner.storage import Location

_TEMPORARY = r"\.[0-9a-f]{16,32}\.tmp"
_HASH = "[0-9a-f]{32}"
_CACHE_KINDS = {
    "cached features": rf"features/{_HASH}/({_HASH}\.(bin|npy)|variant-{_HASH}|{_TEMPORARY})",
    "data indexes": rf"(index|sources|summaries|shards|plans|digests/{_HASH})/({_HASH}\.[a-z.]+|{_TEMPORARY})",
    "hub downloads": r"hub/models--[^/]+/.+",
}


class Item(NamedTuple):
    kind: str
    file: Location
    size: int


@dataclass
class Collection:
    items: list[Item] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was left alone, and why."""


def collect(store: Store, *, dry_run: bool) -> Collection:
    found = Collection()
    for run in store.runs():
        # An unreadable run is named where the cache is left for its sake.
        with contextlib.suppress(UserError):
            found.items += _leftovers(run, store)
    if not dry_run:
        _remove(found.items, store)
    if not store.cache.names():
        return found
    with contextlib.nullcontext(False) if dry_run else leases.collecting(store.cache) as is_used:
        try:
            if is_used:
                raise InUse("another command is preparing data")
            unneeded = _cache_entries(store, found.notes)
        except InUse as reason:
            found.notes.append(f"The cache is left as it is, since {reason}.")
        else:
            found.items += unneeded
            if not dry_run:
                _remove(unneeded, store)
    return found


def _cache_entries(store: Store, notes: list[str]) -> list[Item]:
    listed = [
        (kind, path, size)
        for path, size in store.cache.sizes().items()
        for kind, pattern in _CACHE_KINDS.items()
        if re.fullmatch(pattern, path)
    ]
    needs = CacheNeeds(store, [path for _, path, _ in listed])
    notes += needs.notes
    return [Item(kind, store.cache / path, size) for kind, path, size in listed if not needs.holds(path)]


def _leftovers(run: Run, store: Store) -> Iterator[Item]:
    files = run.folder.sizes()
    if not _has_ended(latest := run.latest()):
        return
    # A checkpoint that has lost only its commit may still be restored.
    kept = {checkpoint.folder.name for checkpoint in run.checkpoints.committed()} | {step_folder(run.last_saved() or 0)}
    needed = {
        name for name in (run.folder / ROLLED_BACK).names() if dependents(Run(run.folder / ROLLED_BACK / name), store)
    }
    for path, size in files.items():
        top, _, rest = path.partition("/")
        folder, name = rest.partition("/")[0], path.rpartition("/")[2]
        if top == ROLLED_BACK and folder not in needed:
            yield Item(f"rolled-back checkpoints of {run.id}", run.folder / path, size)
        elif top in ("checkpoints", "frozen", "attempts", "samples") and (
            re.fullmatch(_TEMPORARY, name)
            or (top == "checkpoints" and folder not in kept and 0 < (writer_of(name) or 0) <= latest.number)
        ):
            yield Item(f"unfinished files of {run.id}", run.folder / path, size)


def _has_ended(attempt: Attempt) -> bool:
    """For certain. A run that is lost for lack of a heartbeat may only be cut off, and may yet commit its files."""
    status = attempt.read("status")
    return attempt.has_concluded() or bool(status and known_dead(status["supervisor"]) and not attempt.record["image"])


def _remove(items: list[Item], store: Store) -> None:
    # What makes the rest count goes first: a commit, a segment's table, a memo.
    for item in sorted(items, key=lambda item: not item.file.name.endswith((COMMIT, ".npy", ".json"))):
        if item.file.is_local:
            item.file.remove()
        else:
            with contextlib.suppress(FileNotFoundError):
                item.file.fs.rm_file(item.file.uri)
    for folder in {item.file.parent for item in items if item.file.is_local}:
        # A live run may be about to write into any of the folders above these.
        while len(folder.uri.removeprefix(store.folder.uri).split("/")) > 3 or folder.name == ROLLED_BACK:
            try:
                os.rmdir(folder.uri)
            except OSError:
                break
            folder = folder.parent
