"""TODO(docstring)."""

from __future__ import annotations

import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.errors import UserError
from runner.plugin import Spec
from runner.plugin.config.spec import Key, _absolute, _absolute_if_path


@dataclass(frozen=True)
class NamedTables:
    """The shape of a table whose keys the user chooses, such as `[networks.NAME]`."""

    entry: Shape


Shape = type[Spec] | NamedTables | None


def shape_of(annotation: Any) -> Shape:
    """Which kind of table a field holds; None for a plain value."""
    if isinstance(annotation, type) and issubclass(annotation, Spec):
        return annotation
    if typing.get_origin(annotation) is list:
        return None
    if typing.get_origin(annotation) is dict:
        return NamedTables(shape_of(typing.get_args(annotation)[1]))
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
    if isinstance(shape, NamedTables):
        return shape.entry
    spec = described_by(shape, table)
    name = spec.keys_to_fields().get(key)
    return shape_of(spec.model_fields[name].annotation) if name else None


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
