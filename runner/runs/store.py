"""The run store: a local folder or fsspec URI with one subfolder per run."""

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
from runner.runs.run import SUMMARY, Run, default_store
from runner.storage import Location, digest, slug

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


class Store:
    """Finds the runs in a store, and chooses ids for new ones."""

    def __init__(self, uri: str | os.PathLike[str] | None = None) -> None:
        self.folder = Location.of(uri) if uri else default_store()
        self.cache = self.folder / CACHE

    def runs(self, prefix: str = "") -> list[Run]:
        """Return the runs whose ids start with `prefix`."""
        return [run for run in self.candidates(prefix) if run.attempts()]

    def candidates(self, prefix: str = "") -> list[Run]:
        """Like `runs`, but without looking into the folders, so some may not be runs."""
        return [self.run(name) for name in self.folder.names() if name.startswith(prefix) and _ID.fullmatch(name)]

    def run(self, run_id: str) -> Run:
        """Return the run with exactly this id, whether or not it exists."""
        if not _ID.fullmatch(run_id):
            raise UserError(
                f'"{run_id[:120]}" is not a valid run id. Use up to 100 letters, digits, dots, hyphens and '
                "underscores, beginning with a letter or a digit."
            )
        return Run(self.folder / run_id)

    def find(self, name: str) -> Run:
        """Return an existing run by id, unique id prefix or URI.

        The id of a removed run is never treated as a prefix, so that repeating a command cannot affect a different run.
        """
        if "/" in name:
            run = Run(Location.of(name))
            run.latest()
            return run
        if (run := self.run(name)).attempts():
            return run
        if run.id_mark.exists():
            raise UserError(f'There is no run "{name}" in {self.folder}: it was removed.')
        matches = self.runs(name)
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise UserError(f'"{name}" is a prefix of several run ids. {suggest("", (run.id for run in matches))}')
        runs = self.runs()
        hint = (
            suggest(name, (run.id for run in runs), "Its runs") if runs else "It is empty. Choose another with --runs."
        )
        raise UserError(f'There is no run "{name}" in {self.folder}. {hint}')

    def new_run(self, name: str, run_id: str | None = None) -> Run:
        """Return a run with an unused id, which is generated from `name` by default. Nothing is written yet."""
        generated_id = f"{slug(name)}-{time.strftime('%y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        run = self.run(generated_id if run_id is None else run_id)
        if run.attempts():
            raise UserError(
                f"The run {run.id} exists already. Choose another id, or resume it with: {run.command('resume')}"
            )
        # `runner rm` deletes the whole folder, so it must not contain unrelated files.
        if set(run.folder.names()) - {"attempts", SUMMARY}:
            raise UserError(f"{run.folder} exists and is not a run. Choose another --run-id.")
        return run

    def run_of_stage(self, key: str, usual_id: str) -> Run:
        """Return the most advanced run with this stage key, or else a run that has yet to be created for it.

        The caller derives `usual_id` from the key, so concurrent launches that need the same stage choose the same run.
        """
        found = [run for run in self.runs() if _is_stage(run, key)]
        if found:
            return max(found, key=_progress_key)
        for number in itertools.count(1):
            run = self.run(usual_id if number == 1 else f"{usual_id}-{number}")
            # A run that has not recorded its inputs yet is either unused, or this same stage, just created by another
            # launch.
            if not run.last_written("inputs"):
                break
        return run


def _is_stage(run: Run, key: str) -> bool:
    """Return whether the run, with its current settings, trains the stage with this key."""
    # One unreadable run must not block all other launches.
    with contextlib.suppress(UserError):
        inputs = run.last_written("inputs")
        # Compare the settings too: a resume may have changed them without having recorded its inputs yet.
        return inputs.get("stage") == key and inputs["settings"] == digest(
            defining_settings(run.latest().spec.manifest)
        )
    return False


def _progress_key(run: Run) -> tuple[bool, bool, int]:
    """Return a sort key that prefers finished runs, then live runs, then the latest checkpoint."""
    health = run.latest().health()
    return health.state == "finished", health.live, max((c.step for c in run.checkpoints.committed()), default=0)
