"""The folder, at any fsspec URI, that holds runs."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import secrets
import time

from runner.errors import UserError, suggest
from runner.manifest.changes import defining_settings
from runner.runs.attempt import CACHE
from runner.runs.run import Run, default_store
from runner.storage import Location, digest, slug

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


class Store:
    def __init__(self, uri: str | os.PathLike[str] | None = None) -> None:
        self.folder = Location.of(uri) if uri else default_store()
        self.cache = self.folder / CACHE

    def runs(self) -> list[Run]:
        return [run for name in self.folder.names() if _ID.fullmatch(name) and (run := self.run(name)).attempts()]

    def run(self, run_id: str) -> Run:
        if not _ID.fullmatch(run_id):
            raise UserError(
                f'"{run_id[:120]}" is no run id. Use up to 100 letters, digits, dots, hyphens and underscores, '
                "beginning with a letter or a digit."
            )
        return Run(self.folder / run_id)

    def find(self, name: str) -> Run:
        """By id, unique prefix of an id, or URI. An id that the store has ever held is never taken as a prefix."""
        if "/" in name:
            run = Run(Location.of(name))
            run.latest()
            return run
        if (run := self.run(name)).attempts():
            return run
        if run.id_mark.exists():
            raise UserError(f'There is no run "{name}" in {self.folder}: it was removed.')
        runs = self.runs()
        matches = [run for run in runs if run.id.startswith(name)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise UserError(f'"{name}" begins several ids. {suggest("", (run.id for run in matches))}')
        hint = suggest(name, (run.id for run in runs), "It holds") if runs else "It is empty; --runs names another."
        raise UserError(f'There is no run "{name}" in {self.folder}. {hint}')

    def new_run(self, name: str, run_id: str | None = None) -> Run:
        """The place for a run. Nothing is written yet."""
        made_up = f"{slug(name)}-{time.strftime('%y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        run = self.run(made_up if run_id is None else run_id)
        if run.attempts():
            raise UserError(
                f"The run {run.id} exists already. Choose another id, or go on with: {run.command('resume')}"
            )
        # `runner rm` deletes the whole folder, so it must hold nothing but the run.
        if set(run.folder.names()) - {"attempts"}:
            raise UserError(f"{run.folder} exists and is not a run. Choose another --run-id.")
        return run

    def run_of_stage(self, key: str, usual_id: str) -> Run:
        """The run that is furthest along with this stage, else the place for one.

        That place follows from the key, so two launches that need the same stage meet at one run.
        """
        found = [run for run in self.runs() if _is_stage(run, key)]
        if found:
            return max(found, key=_how_far)
        for number in itertools.count(1):
            run = self.run(usual_id if number == 1 else f"{usual_id}-{number}")
            # A run that has not recorded its inputs yet is this stage, just created by someone else.
            if not run.last_written("inputs"):
                break
        return run


def _is_stage(run: Run, key: str) -> bool:
    # One unreadable run must not stop all others from launching.
    with contextlib.suppress(UserError):
        inputs = run.last_written("inputs")
        # A resume that has not recorded its inputs yet may have changed the settings.
        return inputs.get("stage") == key and inputs["settings"] == digest(
            defining_settings(run.latest().spec.manifest)
        )
    return False


def _how_far(run: Run) -> tuple[bool, bool, int]:
    health = run.latest().health()
    return health.state == "finished", health.live, max((c.step for c in run.checkpoints.committed()), default=0)
