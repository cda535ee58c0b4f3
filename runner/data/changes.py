"""Describes how the data differs between two indexes, for a run that is resumed on changed data."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np

from runner.data.cache import content_store
from runner.data.index import Index
from runner.data.indexing import INDEX_FOLDER
from runner.storage import Location

_MAX_COMPARED_ROWS = 100_000


def describe_changes(cache: Location, old_file: str, new_file: str) -> list[str]:
    """Return one line for each difference, or no lines if either index is no longer in the cache."""
    with tempfile.TemporaryDirectory(prefix="runner-index-") as scratch:
        paths = [content_store.fetch(cache / INDEX_FOLDER, name, Path(scratch)) for name in (old_file, new_file)]
        return _compare(*map(Index, filter(None, paths))) if all(paths) else []


def _compare(old: Index, new: Index) -> list[str]:
    if old.roles != new.roles:
        return [f"the columns {', '.join(old.roles)} became {', '.join(new.roles)}"]
    before, after = old.keys(old.roles), new.keys(new.roles)
    old_only, new_only = (
        {
            index.label(row): row
            for row in np.flatnonzero(content_store.find_keys(np.sort(other_keys), keys) < 0)[
                :_MAX_COMPARED_ROWS
            ].tolist()
        }
        for index, keys, other_keys in ((old, before, after), (new, after, before))
    )
    lines = [f"{label} was removed" for label in old_only if label not in new_only]
    for label, row in new_only.items():
        if label in old_only:
            roles = [r for r in new.roles if old.cell(old_only[label], f"digest/{r}") != new.cell(row, f"digest/{r}")]
            lines.append(f"{label} has a different {' and '.join(roles)}")
        else:
            lines.append(f"{label} was added")
    return lines or ["the samples are the same, but their order, shards or number of repeats changed"]
