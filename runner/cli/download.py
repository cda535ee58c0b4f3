"""The `download` command."""

from typing import Annotated

import typer

from runner.cli.options import RunName, Runs
from runner.runs.script_output import copy_output
from runner.runs.store import Store
from runner.storage import Location


def download(
    run: RunName,
    out: Annotated[str, typer.Option("--out", metavar="DIR", help="A new or empty folder on this machine.")],
    store: Runs = None,
) -> None:
    """Copy a script run's output folder to this machine.

    From an object store, it copies the latest snapshot: the files that a resume would start with.
    """
    found = Store(store).find(run)
    copy_output(found, Location.of(out))
    print(f"Copied the output of {found.id} to {out}")
