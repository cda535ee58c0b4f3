"""Names what differs between two indexes."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np

from runner.data.cache import content_store
from runner.data.index import Index
from runner.data.indexing import FOLDER
from runner.storage import Location

_MOST_COMPARED = 100_000


def describe_changes(cache: Location, old_file: str, new_file: str) -> list[str]:
    """Nothing if the old index is no longer in the cache."""
    with tempfile.TemporaryDirectory(prefix="runner-index-") as scratch:
        paths = [content_store.fetch(cache / FOLDER, name, Path(scratch)) for name in (old_file, new_file)]
        return _compare(*map(Index, filter(None, paths))) if all(paths) else []


def _compare(old: Index, new: Index) -> list[str]:
    if old.roles != new.roles:
        return [f"the columns {', '.join(old.roles)} became {', '.join(new.roles)}"]
    before, after = old.keys(old.roles), new.keys(new.roles)
    gone, came = (
        {
            index.label(row): row
            for row in np.flatnonzero(content_store.look_up(np.sort(other), own) < 0)[:_MOST_COMPARED].tolist()
        }
        for index, own, other in ((old, before, after), (new, after, before))
    )
    lines = [f"{label} was removed" for label in gone if label not in came]
    for label, row in came.items():
        if label in gone:
            roles = [r for r in new.roles if old.cell(gone[label], f"digest/{r}") != new.cell(row, f"digest/{r}")]
            lines.append(f"{label} has another {' and '.join(roles)}")
        else:
            lines.append(f"{label} was added")
    return lines or ["the same samples are in another order, in other shards, or there more or less often"]
