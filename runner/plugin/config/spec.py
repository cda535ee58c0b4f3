"""The base of every manifest table: frozen, strict pydantic models, with their field types and markers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from runner.errors import UserError, suggest
from runner.plugin.config import registry
from runner.plugin.hooks import CheckedOverrides
from runner.storage import holds_credentials

Key = tuple[str, ...]
ConfigErrors = Iterator[tuple[str, str]]
"""What a `check_*` rule yields: (key, message). The key is relative to the rule's table, or absolute after a "/"."""

T = TypeVar("T")

WEIGHT_FILES = (".safetensors", ".ckpt", ".pth", ".pt", ".bin")
"""The extensions of weight files."""


class Change(Enum):
    """What changing a setting on resume means. An unmarked field inherits the marker of its table."""

    OPERATIONAL = "operational"
    TRAJECTORY = "trajectory"
    STRUCTURAL = "structural"


Operational = Annotated[T, Change.OPERATIONAL]
"""Marks a key that can change freely on resume, since it does not change what is learned."""
Trajectory = Annotated[T, Change.TRAJECTORY]
"""Marks a key that changes what is learned, so that a change on resume needs --allow-change. This is the default."""
Structural = Annotated[T, Change.STRUCTURAL]
"""Marks a key that cannot change on resume, since the checkpoint would no longer fit."""


@dataclass(frozen=True)
class LegacyDefault:
    """Marks a key that was added after a release. Stored runs that lack it get this value, not the key's default."""

    value: Any


class ManifestString(str):
    """A string from a manifest or `--set`, which knows the folder that a relative path in it starts from."""

    folder: str

    def __new__(cls, text: str, folder: str = "") -> Self:
        stated = super().__new__(cls, text)
        stated.folder = folder
        return stated


def _absolute(value: Any) -> Any:
    if not isinstance(value, ManifestString):
        return value
    if not value.strip():
        raise ValueError("expected a path or a URI")
    if any(ord(character) < 32 for character in value):
        raise ValueError("a path cannot hold control characters. Write / for \\, or put the path in 'single quotes'")
    if holds_credentials(value):
        raise ValueError("a URI must not hold a password. Give credentials through the environment")
    if "://" in value:
        return str(value)
    return os.path.normpath(os.path.join(value.folder, os.path.expanduser(value.replace("\\", "/"))))


def _absolute_if_path(value: Any) -> Any:
    path = _absolute(value)
    if isinstance(value, ManifestString) and not (
        value.startswith((".", "/", "~")) or value.endswith((".toml", ".nemo", *WEIGHT_FILES)) or os.path.exists(path)
    ):
        return str(value)
    return path


Uri = Annotated[str, BeforeValidator(_absolute)]
"""A path or URI. A relative path is resolved against the manifest that states it."""
NameOrUri = Annotated[str, BeforeValidator(_absolute_if_path)]
"""A hub name or a run's id, unless it looks like a path or exists as one. A path is made absolute."""

PositiveInt = Annotated[int, Field(ge=1, le=2**53)]
NonNegativeInt = Annotated[int, Field(ge=0, le=2**63 - 1)]
Depth = Annotated[int, Field(ge=1, le=4096)]
"""A number of layers. It is bounded because building a network takes time for each, even on the meta device."""
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Proportion = Annotated[float, Field(ge=0, le=1)]
"""A number from 0 to 1."""
BelowOne = Annotated[float, Field(ge=0, lt=1)]
"""A number from 0 up to, but not including, 1."""


class Spec(CheckedOverrides, BaseModel):
    """One table of the manifest. Its fields are the table's keys.

    A method named `check_*` is a validation rule over several keys: it takes the whole manifest and yields
    `ConfigErrors`. Rules run even when other keys are invalid, so that all mistakes are reported together.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        defer_build=True,
        protected_namespaces=(),
    )

    key_hints: ClassVar[dict[str, str]] = {}
    """Advice for a user who writes one of these unknown keys, where suggesting the nearest key would mislead."""

    @classmethod
    def keys_to_fields(cls) -> dict[str, str]:
        """Map each manifest key to its field's name."""
        return {field.alias or name: name for name, field in cls.model_fields.items()}

    @classmethod
    def concrete(cls, table: dict[str, Any]) -> type[Spec]:
        """Return the class that validates this table."""
        return cls

    @classmethod
    def formerly(cls, name: str) -> LegacyDefault | None:
        """Return the field's `LegacyDefault` marker, if it has one."""
        return next((mark for mark in cls.model_fields[name].metadata if isinstance(mark, LegacyDefault)), None)

    def dump(self, *, stored: bool = False) -> dict[str, Any]:
        """Return the table as JSON data, defaults included.

        The `stored` form leaves out keys that are at their `LegacyDefault`, so that the older code in a run's image can
        read it.
        """
        table = {key: _dump(getattr(self, name), stored) for key, name in self.keys_to_fields().items()}
        for key, name in self.keys_to_fields().items():
            if stored and self.formerly(name) == LegacyDefault(table[key]):
                del table[key]
        return table


class Component(Spec):
    """A table whose `type` selects a registered subclass. The class that sets `kind` holds the keys common to all.

    Subclass it with a new `kind` to make a part of your own model replaceable, through the entry points
    `runner.<kind>`.
    """

    kind: ClassVar[str]
    default_type: ClassVar[str | None] = None

    type: str

    @classmethod
    def concrete(cls, table: dict[str, Any]) -> Any:
        if "kind" not in vars(cls):
            return cls
        name = table.get("type", cls.default_type)
        if not isinstance(name, str):
            found = "is missing" if name is None else f"must be text, but is {name!r}"
            raise UserError(f"{found}. {suggest('', registry.registered(cls.kind))}")
        return registry.lookup(cls.kind, name)

    @classmethod
    def of(cls, name: str | None = None, **settings: Any) -> Self:
        """Build the component of this `type`, or of the kind's default type."""
        return cls.model_validate({"type": name or cls.default_type, **settings})

    @model_validator(mode="wrap")
    @classmethod
    def _select_type(cls, value: Any, handler: Callable[[Any], Any]) -> Any:
        if "kind" not in vars(cls) or not isinstance(value, dict):
            return handler(value)
        try:
            chosen = cls.concrete(value)
        except UserError as error:
            raise PydanticCustomError("component_type", "{reason}", {"reason": str(error)}) from None
        return chosen.model_validate({"type": cls.default_type, **value})


def settings(value: Any, change: Change = Change.TRAJECTORY, key: Key = ()) -> Iterator[tuple[Key, Any, Change]]:
    """Yield the key, value and `Change` class of every setting under a config."""
    if isinstance(value, Spec):
        for child, name in value.keys_to_fields().items():
            marks = [mark for mark in type(value).model_fields[name].metadata if isinstance(mark, Change)]
            yield from settings(getattr(value, name), marks[-1] if marks else change, (*key, child))
    elif isinstance(value, dict):
        for child, entry in value.items():
            yield from settings(entry, change, (*key, child))
    else:
        yield key, value, change


def _dump(value: Any, stored: bool) -> Any:
    if isinstance(value, Spec):
        return value.dump(stored=stored)
    if isinstance(value, dict):
        return {key: _dump(entry, stored) for key, entry in value.items()}
    if isinstance(value, list):
        return [_dump(entry, stored) for entry in value]
    return value
