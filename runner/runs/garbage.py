"""Garbage collection for the run store: deletes unused cache entries and the leftovers of interrupted work.

Files are listed before the runs' needs are read, so a file that a live run writes in the meantime is never a candidate.
Only files whose names match runner's own patterns are deleted.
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
from runner.runs import leases, script_output
from runner.runs.attempt import Attempt
from runner.runs.cache_needs import CacheInUse, CacheNeeds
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


class GarbageFile(NamedTuple):
    """A file that can be deleted. `kind` is the category that `runner gc` reports it under."""

    kind: str
    file: Location
    size: int


@dataclass
class CollectionResult:
    """The files that were deleted, or that would be in a dry run."""

    items: list[GarbageFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Messages that say what was kept, and why."""


def collect(store: Store, *, dry_run: bool) -> CollectionResult:
    """Find the files that no run needs, and delete them unless `dry_run` is set."""
    found = CollectionResult()
    for run in store.runs():
        # Skip an unreadable run here. It is reported below, as the reason for keeping the cache.
        with contextlib.suppress(UserError):
            found.items += _leftovers(run, store)
    if not dry_run:
        _remove(found.items, store)
    if not store.cache.names():
        return found
    with contextlib.nullcontext(False) if dry_run else leases.collecting(store.cache) as is_used:
        try:
            if is_used:
                raise CacheInUse("another command is preparing data")
            unneeded = _cache_entries(store, found.notes)
        except CacheInUse as reason:
            found.notes.append(f"The cache was not cleaned, because {reason}.")
        else:
            found.items += unneeded
            if not dry_run:
                _remove(unneeded, store)
    return found


def _cache_entries(store: Store, notes: list[str]) -> list[GarbageFile]:
    """Return the cache files that no run needs, and append any remarks to `notes`."""
    listed = [
        (kind, path, size)
        for path, size in store.cache.sizes().items()
        for kind, pattern in _CACHE_KINDS.items()
        if re.fullmatch(pattern, path)
    ]
    needs = CacheNeeds(store, [path for _, path, _ in listed])
    notes += needs.notes
    return [GarbageFile(kind, store.cache / path, size) for kind, path, size in listed if not needs.is_needed(path)]


def _leftovers(run: Run, store: Store) -> Iterator[GarbageFile]:
    """Yield the temporary files, uncommitted checkpoints and unneeded rollback backups of a run that has ended."""
    files = run.folder.sizes()
    if not _has_ended(latest := run.latest()):
        return
    if latest.is_script:
        # A script's files are its own, whatever their names. Only uploads that no snapshot holds are left over.
        for key, size in script_output.unused_objects(run, script_output.snapshot(run) or {}).items():
            if key in files and latest.owns_run():
                yield GarbageFile(f"unused uploads of {run.id}", run.folder / key, size)
        return
    # Keep the last saved step even without its commit.json, because the user may still restore that file.
    kept = {checkpoint.folder.name for checkpoint in run.checkpoints.committed()} | {step_folder(run.last_saved() or 0)}
    needed = {
        name for name in (run.folder / ROLLED_BACK).names() if dependents(Run(run.folder / ROLLED_BACK / name), store)
    }
    is_finished = latest.read("status").get("state") == "finished"
    for path, size in files.items():
        top, _, rest = path.partition("/")
        folder, name = rest.partition("/")[0], path.rpartition("/")[2]
        if top == ROLLED_BACK and folder not in needed:
            yield GarbageFile(f"rolled-back checkpoints of {run.id}", run.folder / path, size)
        elif top == run.compiled.name and is_finished:
            yield GarbageFile(f"compile cache of {run.id}", run.folder / path, size)
        elif top in ("checkpoints", "frozen", "attempts", "samples", run.compiled.name) and (
            re.fullmatch(_TEMPORARY, name)
            or (top == "checkpoints" and folder not in kept and 0 < (writer_of(name) or 0) <= latest.number)
        ):
            yield GarbageFile(f"unfinished files of {run.id}", run.folder / path, size)


def _has_ended(attempt: Attempt) -> bool:
    """Return whether the attempt has certainly ended.

    A missing heartbeat is not enough: the attempt may only be disconnected, and could still commit its files.
    """
    status = attempt.read("status")
    return attempt.has_concluded() or bool(status and known_dead(status["supervisor"]) and not attempt.record["image"])


def _remove(items: list[GarbageFile], store: Store) -> None:
    # Delete the files that refer to other files first: commit.json, a cache segment's table, and JSON records.
    for item in sorted(items, key=lambda item: not item.file.name.endswith((COMMIT, ".npy", ".json"))):
        if item.file.is_local:
            item.file.remove()
        else:
            with contextlib.suppress(FileNotFoundError):
                item.file.fs.rm_file(item.file.uri)
    for folder in {item.file.parent for item in items if item.file.is_local}:
        # Remove only deeply nested empty folders, because a live run may be about to write into the upper ones.
        while len(folder.uri.removeprefix(store.folder.uri).split("/")) > 3 or folder.name == ROLLED_BACK:
            try:
                os.rmdir(folder.uri)
            except OSError:
                break
            folder = folder.parent
