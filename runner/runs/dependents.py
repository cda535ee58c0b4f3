"""Finds the runs that depend on a parent run. A run needs its parent until it has a checkpoint of its own."""

from __future__ import annotations

import contextlib
import os

from runner.errors import UserError
from runner.manifest.changes import defining_settings
from runner.runs.run import Run
from runner.runs.store import Store
from runner.storage import Location


def dependents(parent: Run, store: Store) -> list[Run]:
    """Return the runs in `store` that still need `parent`.

    This includes runs that start from a file or a rolled-back checkpoint inside the parent's folder.
    """
    found = []
    for run in store.runs():
        # One unreadable run must not block the removal of all others.
        with contextlib.suppress(UserError):
            if run.folder != parent.folder and not run.checkpoints.committed() and _needs(run, parent, store):
                found.append(run)
    return found


def _needs(run: Run, parent: Run, store: Store) -> bool:
    attempt = run.latest()
    if attempt.is_script:
        return False
    recorded = attempt.record.get("fork") or attempt.read("inputs").get("parent")
    if recorded:
        return _is_within(Location(recorded.get("run") or recorded["file"]), parent.folder)
    first, *later = (stage.manifest for stage in attempt.spec.stages())
    if later and defining_settings(parent.latest().spec.manifest) in map(defining_settings, [first, *later[:-1]]):
        return True
    if first.init is None:
        return False
    source = Location.of(first.init.source) if first.init.is_file else store.find(first.init.source).folder
    return _is_within(source, parent.folder)


def _is_within(location: Location, folder: Location) -> bool:
    inner, outer = (os.path.realpath(each.uri) if each.is_local else each.uri for each in (location, folder))
    return f"{inner}/".startswith(f"{outer}/")
