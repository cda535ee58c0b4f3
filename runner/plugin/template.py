"""Starting manifests for `runner new`, which are registered under the entry-point group `runner.template`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from runner.plugin.config.model import Column


@dataclass(frozen=True, kw_only=True)
class Template:
    """The manifest that `runner new NAME DIR` copies, with those that it `extends` or has as earlier stages.

    Its `[data]` table needs a line that starts with `uri = `, which `--data` replaces. Without `--data`, a
    relative path there is made absolute, so the copy reads the data that ships beside the template.
    """

    small: str | None = None
    """The file name of a manifest that trains on a CPU."""
    full: str | None = None
    """The file name of the manifest that `--full` selects."""
    folder: Path | None = None
    """Where those files are, such as `Path(__file__).parent`. None means the manifests that ship with runner."""
    probe: Mapping[str, Column] = field(default_factory=dict)
    """Columns, by role, to look for in the first row of `--data`."""
    adapt_full: Callable[[dict[str, str], set[str]], dict[str, str]] | None = None
    """Edits the texts of the full-size manifests, by file name, given which of the `probe` roles the data has."""
