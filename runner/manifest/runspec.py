"""The fully specified run: all that passes from the control half to the workers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from runner.errors import UserError
from runner.manifest.fields import NamedTables, Shape, shape_under
from runner.plugin import Manifest
from runner.plugin.config.spec import Key


@dataclass(frozen=True)
class RunSpec:
    manifest: Manifest
    parent: RunSpec | None = None
    """The earlier stage, where `init.from` names a manifest."""
    file: str | None = field(default=None, compare=False)
    """The manifest's path, where a resume looks for the secrets that are not stored."""

    def stages(self) -> list[RunSpec]:
        """The earliest stage first, this one last."""
        return [*(self.parent.stages() if self.parent else []), self]

    def dump(self) -> dict[str, Any]:
        return {"manifest": self.manifest.dump(stored=True), "parent": self.parent and self.parent.dump()}

    @classmethod
    def load(cls, stored: dict[str, Any]) -> RunSpec:
        try:
            manifest = Manifest.model_validate(_as_it_was(Manifest, stored["manifest"], ()))
        except (UserError, ValidationError) as error:
            raise UserError(f"The run's stored settings do not fit the installed components: {error}") from error
        return cls(manifest, stored["parent"] and cls.load(stored["parent"]))


def _as_it_was(shape: Shape, table: Any, key: Key) -> Any:
    """A stored table with the keys added since, at the values that keep its behaviour. Defaults never apply."""
    if shape is None or not isinstance(table, dict):
        return table
    table = dict(table)
    if not isinstance(shape, NamedTables):
        spec = shape.concrete(table)
        for child, name in spec.keys_to_fields().items():
            if child not in table:
                if (former := spec.formerly(name)) is None:
                    raise UserError(f"they lack {'.'.join((*key, child))}, which is not marked with `Formerly`.")
                table[child] = former.value
    return {child: _as_it_was(shape_under(shape, table, child), value, (*key, child)) for child, value in table.items()}
