"""Decides whether a script run may start again, and which copy of its folder it then runs."""

from __future__ import annotations

import os

from runner.errors import UserError, listing
from runner.launch.script_folder import PackedFolder, pack
from runner.manifest.changes import Difference
from runner.manifest.layers import display_path
from runner.plugin.config.script import Script
from runner.plugin.config.spec import Change
from runner.runs.run import Run
from runner.runs.script_output import has_output

RESUME_NOTE = "The script starts again on the same output folder. Whether it resumes exactly is up to the script."
_FOLDER_KEYS = ("script.path", "script.folder", "script.exclude", "script.include")


def require_allowed(run: Run, changes: list[Difference], *, allow_change: bool, upgrade: bool) -> None:
    """Raise `UserError` for changes that need a flag. Arguments may change freely until the script has any output."""
    if not upgrade and (keys := [change.key for change in changes if change.key in _FOLDER_KEYS]):
        raise UserError(f"A run keeps its copy of the script's folder, so {keys[0]} would do nothing. Add --upgrade.")
    arguments = [str(c) for c in changes if c.change is not Change.OPERATIONAL and c.key not in _FOLDER_KEYS]
    if arguments and not allow_change and has_output(run):
        raise UserError(
            f"The script would continue on its earlier output with other arguments:\n{listing(arguments)}\n"
            "Add --allow-change to accept them."
        )


def changed_folder(
    run: Run, script: Script, changes: list[Difference], *, upgrade: bool
) -> tuple[PackedFolder | None, list[str]]:
    """Return the folder to send in place of the run's stored copy, if any, and notes on that choice."""
    shown = display_path(script.root)
    try:
        current = pack(script, run.folder.parent)
    except UserError as error:
        # --upgrade also renews the image, which must be possible on a machine that lacks the folder.
        if upgrade and (os.path.exists(script.path) or any(change.key in _FOLDER_KEYS for change in changes)):
            raise
        return None, [f"Note: the run uses its stored copy of {shown}. {error}"]
    if upgrade:
        return current, current.notes
    if current.digest == run.latest().record["code"]["digest"]:
        return None, []
    return None, [f"Note: {shown} has changed, but the run uses its stored copy. To send the new one, add --upgrade."]
