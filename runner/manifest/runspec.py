"""`RunSpec`, the resolved settings that the command line passes to the workers through the run store."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from runner.errors import UserError
from runner.manifest.fields import NamedTables, TableType, child_table_type
from runner.plugin import Manifest
from runner.plugin.config.script import Script, ScriptManifest, manifest_class
from runner.plugin.config.spec import Key


@dataclass(frozen=True)
class RunSpec:
    """A validated manifest with all defaults filled in, and the chain of stages that precede it."""

    manifest: Manifest
    parent: RunSpec | None = None
    """The previous stage, if `init.from` names a manifest."""
    file: str | None = field(default=None, compare=False)
    """The manifest's path. A resume reads it for the secrets that are not stored with the run."""
    open_lora_keys: tuple[str, ...] = ()
    """The keys of `[lora]` that the manifest leaves to the file in `init.from`, until that file has been read."""

    @property
    def script(self) -> Script | None:
        """The `[script]` table of a script job, whose manifest has no training tables. None for any other run."""
        return self.manifest.script if isinstance(self.manifest, ScriptManifest) else None

    def stages(self) -> list[RunSpec]:
        """Return all stages in training order, ending with this one."""
        return [*(self.parent.stages() if self.parent else []), self]

    def dump(self) -> dict[str, Any]:
        """Return the JSON data that is stored with a run."""
        stored = {"manifest": self.manifest.dump(stored=True), "parent": self.parent and self.parent.dump()}
        return stored | ({"open_lora_keys": list(self.open_lora_keys)} if self.open_lora_keys else {})

    @classmethod
    def load(cls, stored: dict[str, Any]) -> RunSpec:
        """Rebuild a spec from the result of `dump`, which may come from an earlier release."""
        try:
            kind = manifest_class(stored["manifest"])
            manifest = kind.model_validate(_with_legacy_defaults(kind, stored["manifest"], ()))
        except (UserError, ValidationError) as error:
            raise UserError(f"The run's stored settings do not match the installed components: {error}") from error
        parent = stored["parent"] and cls.load(stored["parent"])
        return cls(manifest, parent, open_lora_keys=tuple(stored.get("open_lora_keys", ())))


def _with_legacy_defaults(table_type: TableType, table: Any, key: Key) -> Any:
    """Return a stored table with each key that was added in a later release set to its `LegacyDefault`.

    Ordinary defaults are never applied, because they could change how a stored run behaves.
    """
    if table_type is None or not isinstance(table, dict):
        return table
    table = dict(table)
    if not isinstance(table_type, NamedTables):
        spec = table_type.concrete(table)
        for child, name in spec.keys_to_fields().items():
            if child not in table:
                if (legacy := spec.formerly(name)) is None:
                    raise UserError(f"they lack {'.'.join((*key, child))}, which has no `LegacyDefault`.")
                table[child] = legacy.value
    return table | {
        child: _with_legacy_defaults(child_table_type(table_type, table, child), value, (*key, child))
        for child, value in table.items()
        if isinstance(value, dict)
    }
