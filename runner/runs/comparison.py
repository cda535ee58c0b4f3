"""What sets several runs apart."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from runner.manifest.changes import shown_value
from runner.plugin import Manifest
from runner.plugin.config.spec import settings


def flat_settings(manifest: Manifest) -> dict[str, str]:
    """Each as it would be typed, unless it may be secret."""
    return {key: shown_value(key, text) for key, text in _flat(manifest).items()}


def differing(manifests: Sequence[Manifest]) -> dict[str, list[str]]:
    """By key, each manifest's value. Names always differ, and are left out."""
    flat = [_flat(manifest) for manifest in manifests]
    values = {key: [own.get(key, "") for own in flat] for own in flat for key in own if key != "name"}
    return {key: [shown_value(key, text) for text in row] for key, row in values.items() if len(set(row)) > 1}


def _flat(manifest: Manifest) -> dict[str, str]:
    return {".".join(key): _typed(value) for key, value, _ in settings(manifest) if value is not None}


def _typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=lambda spec: spec.dump())
