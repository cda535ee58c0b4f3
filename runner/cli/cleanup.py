"""`rm` and `gc`."""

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
    run: Annotated[list[str], typer.Argument(metavar="RUN...", help="Ids, unique prefixes of ids, or URIs.")],
    force: Annotated[
        bool, typer.Option("--force", help="Do not ask, and remove parents that runs still need.")
    ] = False,
    store: Runs = None,
) -> None:
    """Delete runs that are not live, with their checkpoints. If one is refused, none is deleted."""
    named = {name: Store(store).find(name) for name in run}
    doomed = {found.folder: found for found in named.values()}
    for found in doomed.values():
        observe.require_ended(found, found.latest())
        if not force:
            _require_unneeded(found, Store(store), list(doomed.values()))
    for name, found in named.items():
        is_prefix = "/" not in name and name != found.id
        if is_prefix and not force and sys.stdin and sys.stdin.isatty():
            typer.confirm(f'"{name}" is the start of {found.id}. Remove that run?', abort=True)
    for found in doomed.values():
        if note := observe.clean_up(found.latest(), entirely=True):
            print(note, file=sys.stderr)
        found.remove()
        print(f"Removed {found.id}.")


def _require_unneeded(run: Run, store: Store, also_removed: list[Run]) -> None:
    stores = {each.folder: each for each in (store, Store(run.folder.parent.uri))}
    children = {child.folder: child.id for each in stores.values() for child in dependents(run, each)}
    if names := [name for folder, name in children.items() if folder not in [other.folder for other in also_removed]]:
        raise UserError(
            f"{run.id} is the parent of {', '.join(names)}, which has no checkpoint of its own yet. "
            f"Wait for one, or remove both, or remove it all the same with: {run.command('rm', '--force')}"
        )


def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be freed, and free nothing.")] = False,
    store: Runs = None,
) -> None:
    """Free the cache entries and leftovers that no run in the store needs. It is safe beside live runs."""
    found = collect(Store(store), dry_run=dry_run)
    sizes, counts = Counter[str](), Counter(item.kind for item in found.items)
    for item in found.items:
        sizes[item.kind] += item.size
    for kind, size in sizes.items():
        print(f"{size_text(size):>10}  {kind} ({counts[kind]} file{'s' * (counts[kind] > 1)})")
    print(*found.notes, f"{'Would free' if dry_run else 'Freed'} {size_text(sizes.total())}.", sep="\n")
