"""Flattens and compares the settings of runs, for `ls`, sweeps and reports."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from runner.manifest.changes import shown_value
from runner.plugin import Manifest
from runner.plugin.config.spec import settings


def flat_settings(manifest: Manifest) -> dict[str, str]:
    """Return every setting by dotted key, formatted as for `--set`. Values that may be secret are hidden."""
    return {key: shown_value(key, text) for key, text in _flat(manifest).items()}


def differing(manifests: Sequence[Manifest]) -> dict[str, list[str]]:
    """Return the settings that differ between manifests, with one value per manifest. `name` is ignored."""
    flat = [_flat(manifest) for manifest in manifests]
    keys = dict.fromkeys(key for values_by_key in flat for key in values_by_key if key != "name")
    values = {key: [values_by_key.get(key, "") for values_by_key in flat] for key in keys}
    return {key: [shown_value(key, text) for text in row] for key, row in values.items() if len(set(row)) > 1}


def _flat(manifest: Manifest) -> dict[str, str]:
    return {".".join(key): _format_value(value) for key, value, _ in settings(manifest) if value is not None}


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=lambda spec: spec.dump())
