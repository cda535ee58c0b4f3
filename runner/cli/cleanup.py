"""The `rm` and `gc` commands."""

import sys
from collections import Counter
from typing import Annotated

import typer

from runner.cli.listing import size_text
from runner.cli.options import Runs
from runner.errors import UserError
from runner.launch import observe
from runner.runs.dependents import dependents
from runner.runs.garbage import collect
from runner.runs.run import Run
from runner.runs.store import Store


def rm(
    run: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run ids, unique id prefixes, or run URIs.")],
    force: Annotated[
        bool, typer.Option("--force", help="Skip the confirmation, and delete runs even if other runs depend on them.")
    ] = False,
    store: Runs = None,
) -> None:
    """Delete runs and their checkpoints.

    A run that is pending or running cannot be deleted. If any of the runs cannot be deleted, none is.
    """
    named = {name: Store(store).find(name) for name in run}
    to_remove = {found.folder: found for found in named.values()}
    for found in to_remove.values():
        observe.require_ended(found, found.latest())
        if not force:
            _require_no_dependents(found, Store(store), list(to_remove.values()))
    for name, found in named.items():
        is_prefix = "/" not in name and name != found.id
        if is_prefix and not force and sys.stdin and sys.stdin.isatty():
            typer.confirm(f'"{name}" is a prefix of {found.id}. Remove that run?', abort=True)
    for found in to_remove.values():
        if note := observe.clean_up(found.latest(), entirely=True):
            print(note, file=sys.stderr)
        found.remove()
        print(f"Removed {found.id}.")


def _require_no_dependents(run: Run, store: Store, also_removed: list[Run]) -> None:
    """Raise `UserError` if a run that is not being removed still needs `run` as its parent."""
    stores = {each.folder: each for each in (store, Store(run.folder.parent.uri))}
    children = {child.folder: child.id for each in stores.values() for child in dependents(run, each)}
    if names := [name for folder, name in children.items() if folder not in [other.folder for other in also_removed]]:
        raise UserError(
            f"{run.id} is the parent of {', '.join(names)}, which has no checkpoint of its own yet. "
            f"Wait for that checkpoint, remove both runs, or remove it anyway with: {run.command('rm', '--force')}"
        )


def gc(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be deleted, without deleting it.")
    ] = False,
    store: Runs = None,
) -> None:
    """Delete unused cache entries and leftover files.

    Only files that no run in the store needs are deleted. It is safe to use while runs are training.
    """
    result = collect(Store(store), dry_run=dry_run)
    sizes, counts = Counter[str](), Counter(item.kind for item in result.items)
    for item in result.items:
        sizes[item.kind] += item.size
    for kind, size in sizes.items():
        print(f"{size_text(size):>10}  {kind} ({counts[kind]} file{'s' * (counts[kind] > 1)})")
    print(*result.notes, f"{'Would free' if dry_run else 'Freed'} {size_text(sizes.total())}.", sep="\n")
