"""Introspection of config classes: which fields hold nested tables, and which name files or Hub repositories."""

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
    """The type of a table whose keys the user chooses, such as `[networks.NAME]`."""

    entry: TableType


TableType = type[Spec] | NamedTables | None
"""What a manifest key holds: a table with a config class, a table with user-chosen keys, or (None) a plain value."""


def table_type_of(annotation: Any) -> TableType:
    """Return the table type for a field's annotation, or None if the field holds a plain value."""
    if isinstance(annotation, type) and issubclass(annotation, Spec):
        return annotation
    if typing.get_origin(annotation) is list:
        return None
    if typing.get_origin(annotation) is dict:
        return NamedTables(table_type_of(typing.get_args(annotation)[1]))
    return next(filter(None, map(table_type_of, typing.get_args(annotation))), None)


def concrete_spec(table_type: type[Spec], table: dict[str, Any]) -> type[Spec]:
    """Return the config class that the table's `type` selects, or the base class if that `type` is invalid."""
    try:
        return table_type.concrete(table)
    except UserError:
        return table_type


def child_table_type(table_type: TableType, table: dict[str, Any], key: str) -> TableType:
    """Return the table type of `table[key]`, given the type of `table`."""
    if table_type is None:
        return None
    if isinstance(table_type, NamedTables):
        return table_type.entry
    spec = concrete_spec(table_type, table)
    name = spec.keys_to_fields().get(key)
    return table_type_of(spec.model_fields[name].annotation) if name else None


def path_settings(value: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """Yield the key and value of every setting in a config that names a file or folder."""
    return ((full_key, name) for full_key, name in _location_settings(value, key) if _is_uri(name))


def hub_names(value: Any) -> Iterator[str]:
    """Yield the Hugging Face repositories that a manifest names. A bare name in `init.from` is a run id instead."""
    return (name for key, name in _location_settings(value, ()) if key[0] != "init" and not _is_uri(name))


def _is_uri(name: str) -> bool:
    return name.startswith("/") or "://" in name


def _location_settings(value: Any, key: Key) -> Iterator[tuple[Key, str]]:
    """Yield the key and value of every setting that is declared as `Uri` or `NameOrUri`."""
    if isinstance(value, Spec):
        for child, name in value.keys_to_fields().items():
            field, entry = type(value).model_fields[name], getattr(value, name)
            if isinstance(entry, str) and _is_location((field.annotation, *field.metadata)):
                yield (*key, child), entry
            elif isinstance(entry, list) and _is_location((field.annotation, *field.metadata)):
                yield from (((*key, child), location) for location in entry if isinstance(location, str))
            else:
                yield from _location_settings(entry, (*key, child))
    elif isinstance(value, dict):
        for child, entry in value.items():
            yield from _location_settings(entry, (*key, child))


def _is_location(annotations: tuple[Any, ...]) -> bool:
    validators = (getattr(annotation, "func", None) for annotation in annotations)
    nested = (_is_location(typing.get_args(annotation)) for annotation in annotations)
    return any(validator in (_absolute, _absolute_if_path) for validator in validators) or any(nested)
