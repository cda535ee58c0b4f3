"""Expands `[sweep]`, in which each key has a list of values, into one run per combination."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from runner.manifest.layers import Layer, ManifestError, Merged, Problem
from runner.manifest.runspec import RunSpec
from runner.plugin.config.spec import Key
from runner.storage import digest

MAX_RUNS = 256


def sweep_layers(merged: Merged, options: Sequence[Layer]) -> list[Layer]:
    """Return one layer of overrides per run of the sweep, or none without a sweep. The first key varies slowest."""
    if "sweep" not in merged.table:
        return []
    axes, problems = dict(_axes(merged.table["sweep"], ())), []
    set_keys = {key for layer in options for key in layer.raw_text}
    for key, values in axes.items():
        if not key or not isinstance(values, list) or not values:
            problems.append((key, "expected keys with lists of values, such as optimizer.lr = [1e-4, 3e-4]"))
        elif key in set_keys or key[0] in ("name", "sweep", "unset"):
            problems.append((key, "cannot be swept, or is also set by an option. Remove one of the two."))
    if not problems and (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        problems.append(((), f"makes {count:,} runs; the maximum is {MAX_RUNS}."))
    origin = merged.origin(("sweep",))
    if problems:
        raise ManifestError([Problem(origin.source, ".".join(("sweep", *key)), text) for key, text in problems])
    layers = []
    for values in itertools.product(*axes.values()):
        # The layer needs no folder, because each value already carries the folder of the file that set it.
        layers.append(Layer(f"{origin.source} [sweep]", "", {}))
        for key, value in zip(axes, values, strict=True):
            table = layers[-1].table
            for part in key[:-1]:
                table = table.setdefault(part, {})
            table[key[-1]] = value
    return layers


def distinct(specs: Sequence[RunSpec], tables: Sequence[str]) -> list[RunSpec]:
    """Return the specs without those that equal an earlier one in all the given top-level tables."""
    found: dict[str, RunSpec] = {}
    for spec in specs:
        found.setdefault(digest([spec.manifest.dump().get(table) for table in tables]), spec)
    return list(found.values())


def _axes(table: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    """Yield each swept key with its values, flattening nested tables and dotted names."""
    if isinstance(table, dict) and table:
        for name, value in table.items():
            yield from _axes(value, (*key, *name.split(".")))
    elif key[:2] == ("script", "options") and len(key) > 3:
        # A script's options hold no tables, so any further dots belong to the option's name, as in --trainer.lr.
        yield (*key[:2], ".".join(key[2:])), table
    else:
        yield key, table
