"""What every table of a manifest is built from: frozen, strict pydantic models and the marks on their fields."""

from __future__ import annotations

import os
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from runner.errors import UserError, suggest
from runner.manifest import registry
from runner.storage import holds_credentials

Key = tuple[str, ...]
Conflicts = Iterator[tuple[str, str]]
"""What a rule yields: (key, message). A key is relative to the rule's table, or to the top after a "/"."""

T = TypeVar("T")

WEIGHT_FILES = (".safetensors", ".ckpt", ".pth", ".pt", ".bin")


class Change(Enum):
    """What it means to change a setting on resume. An unmarked field is as its table is."""

    OPERATIONAL = "operational"
    TRAJECTORY = "trajectory"
    STRUCTURAL = "structural"


Operational = Annotated[T, Change.OPERATIONAL]
Trajectory = Annotated[T, Change.TRAJECTORY]
Structural = Annotated[T, Change.STRUCTURAL]


@dataclass(frozen=True)
class Formerly:
    """Marks a key added after a release: stored runs that lack it get this value, not the key's default."""

    value: Any


class Stated(str):
    """Text from a manifest or `--set`, which knows the folder that a relative path in it starts from."""

    folder: str

    def __new__(cls, text: str, folder: str = "") -> Self:
        stated = super().__new__(cls, text)
        stated.folder = folder
        return stated


def _absolute(value: Any) -> Any:
    if not isinstance(value, Stated):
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
    if isinstance(value, Stated) and not (
        value.startswith((".", "/", "~")) or value.endswith((".toml", ".nemo", *WEIGHT_FILES)) or os.path.exists(path)
    ):
        return str(value)
    return path


Uri = Annotated[str, BeforeValidator(_absolute)]
NameOrUri = Annotated[str, BeforeValidator(_absolute_if_path)]
"""A hub name or a run's id, unless it looks like a path or is one."""

Count = Annotated[int, Field(ge=1, le=2**53)]
Natural = Annotated[int, Field(ge=0, le=2**63 - 1)]
Depth = Annotated[int, Field(ge=1, le=4096)]
"""A count of layers. Building a network takes time for each, even without memory."""
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]


class Spec(BaseModel):
    """One table.

    A method named `check_*` is a rule over several keys: it takes the whole manifest and yields `Conflicts`.
    Rules run even when other keys are wrong, so that all mistakes are reported together.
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
    """What to tell a user who writes one of these unknown keys, where the nearest known key would mislead."""

    @classmethod
    def keys_to_fields(cls) -> dict[str, str]:
        return {field.alias or name: name for name, field in cls.model_fields.items()}

    @classmethod
    def concrete(cls, table: dict[str, Any]) -> type[Spec]:
        """The class that describes this table."""
        return cls

    @classmethod
    def formerly(cls, name: str) -> Formerly | None:
        return next((mark for mark in cls.model_fields[name].metadata if isinstance(mark, Formerly)), None)

    def dump(self, *, stored: bool = False) -> dict[str, Any]:
        """Plain JSON data, defaults included.

        The `stored` form leaves out the keys that are at their `Formerly` value, so that the older code in a run's
        image can read it.
        """
        table = {key: _dump(getattr(self, name), stored) for key, name in self.keys_to_fields().items()}
        for key, name in self.keys_to_fields().items():
            if stored and self.formerly(name) == Formerly(table[key]):
                del table[key]
        return table


class Component(Spec):
    """A table whose `type` selects a registered subclass. The class that sets `kind` holds the keys common to all."""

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
        """The component of this `type`, or of the kind's default one."""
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


@dataclass(frozen=True)
class Named:
    """The shape of a table whose keys the user chooses, such as `[networks.NAME]`."""

    entry: Shape


Shape = type[Spec] | Named | None


def shape_of(annotation: Any) -> Shape:
    """Which kind of table a field holds; None for a plain value."""
    if isinstance(annotation, type) and issubclass(annotation, Spec):
        return annotation
    if typing.get_origin(annotation) is list:
        return None
    if typing.get_origin(annotation) is dict:
        return Named(shape_of(typing.get_args(annotation)[1]))
    return next(filter(None, map(shape_of, typing.get_args(annotation))), None)


def described_by(shape: type[Spec], table: dict[str, Any]) -> type[Spec]:
    """The table's class, or only its kind's where the `type` is wrong."""
    try:
        return shape.concrete(table)
    except UserError:
        return shape


def shape_under(shape: Shape, table: dict[str, Any], key: str) -> Shape:
    if shape is None:
        return None
    if isinstance(shape, Named):
        return shape.entry
    spec = described_by(shape, table)
    name = spec.keys_to_fields().get(key)
    return shape_of(spec.model_fields[name].annotation) if name else None


def settings(value: Any, change: Change = Change.TRAJECTORY, key: Key = ()) -> Iterator[tuple[Key, Any, Change]]:
    """Every plain value under a spec, with what changing it means."""
    if isinstance(value, Spec):
        for child, name in value.keys_to_fields().items():
            marks = [mark for mark in type(value).model_fields[name].metadata if isinstance(mark, Change)]
            yield from settings(getattr(value, name), marks[-1] if marks else change, (*key, child))
    elif isinstance(value, dict):
        for child, entry in value.items():
            yield from settings(entry, change, (*key, child))
    else:
        yield key, value, change


def places(value: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """Every setting under a spec that names a file or folder."""
    return ((own, name) for own, name in _names(value, key) if _is_uri(name))


def hub_names(value: Any) -> Iterator[str]:
    """The hub repositories that a manifest names. What `init.from` names in that way is a run."""
    return (name for key, name in _names(value, ()) if key[0] != "init" and not _is_uri(name))


def _is_uri(name: str) -> bool:
    return name.startswith("/") or "://" in name


def _names(value: Any, key: Key) -> Iterator[tuple[Key, str]]:
    if isinstance(value, Spec):
        for child, name in value.keys_to_fields().items():
            field, entry = type(value).model_fields[name], getattr(value, name)
            if isinstance(entry, str) and _is_place((field.annotation, *field.metadata)):
                yield (*key, child), entry
            elif isinstance(entry, list) and _is_place((field.annotation, *field.metadata)):
                yield from (((*key, child), place) for place in entry if isinstance(place, str))
            else:
                yield from _names(entry, (*key, child))
    elif isinstance(value, dict):
        for child, entry in value.items():
            yield from _names(entry, (*key, child))


def _is_place(annotations: tuple[Any, ...]) -> bool:
    validators = (getattr(annotation, "func", None) for annotation in annotations)
    nested = (_is_place(typing.get_args(annotation)) for annotation in annotations)
    return any(validator in (_absolute, _absolute_if_path) for validator in validators) or any(nested)


def _dump(value: Any, stored: bool) -> Any:
    if isinstance(value, Spec):
        return value.dump(stored=stored)
    if isinstance(value, dict):
        return {key: _dump(entry, stored) for key, entry in value.items()}
    if isinstance(value, list):
        return [_dump(entry, stored) for entry in value]
    return value
