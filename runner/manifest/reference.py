"""Describes all keys of the installed config classes, as a JSON Schema and as the tables of docs/reference.md."""

from __future__ import annotations

import ast
import inspect
import itertools
import json
import textwrap
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from runner.manifest.fields import NamedTables, TableType, table_type_of
from runner.plugin import Component, Manifest, Spec
from runner.plugin.config import registry
from runner.plugin.config.script import Script, ScriptManifest
from runner.plugin.config.spec import Change

Schema = dict[str, Any]

_STRING_LIST = {"type": "array", "items": {"type": "string"}}
_MERGE_DIRECTIVES = {
    "extends": {
        "anyOf": [{"type": "string"}, _STRING_LIST],
        "description": "The manifests that this one inherits from.",
    },
    "unset": {**_STRING_LIST, "description": "Inherited keys to remove."},
    "sweep": {"type": "object", "description": "Keys with lists of values. Each combination is one run."},
}
_TYPE_NAMES = {"integer": "integer", "boolean": "true, false", "string": "string", "object": "table"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


@cache
def _field_docstrings(spec: type) -> dict[str, str]:
    """Return the docstrings of the fields that a class itself defines, parsed from its source."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(spec))).body
    except (OSError, TypeError):
        return {}
    return {
        ast.unparse(field.target): " ".join(str(note.value.value).split())
        for field, note in itertools.pairwise(getattr(definition, "body", ()))
        if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr) and isinstance(note.value, ast.Constant)
    }


def _field_docstring(spec: type[Spec], name: str) -> str:
    """Return a field's docstring, which may be inherited."""
    return next(
        filter(None, (_field_docstrings(base).get(name) for base in spec.__mro__ if issubclass(base, Spec))), ""
    )


def _fields(spec: type[Spec]) -> Iterator[tuple[str, FieldInfo, str]]:
    spec.model_rebuild()
    for key, name in spec.keys_to_fields().items():
        yield key, spec.model_fields[name], _field_docstring(spec, name)


def _implementations(spec: type[Spec]) -> dict[str, type[Spec]]:
    """Return the registered implementations of a component's base class, by type name. Other classes have none."""
    if not (issubclass(spec, Component) and "kind" in vars(spec)):
        return {}
    return {name: registry.lookup(spec.kind, name) for name in sorted(registry.registered(spec.kind))}


def _value_schema(field: FieldInfo) -> Schema:
    """Return the JSON Schema of a field that is not a nested config table."""
    annotation: Any = Annotated[field.annotation, *field.metadata, None]
    schema = TypeAdapter(annotation).json_schema()
    # A schema with definitions is a list of tables or arbitrary JSON. Keep only its top-level type.
    return {"type": schema["type"]} if "$defs" in schema else schema


def _default(field: FieldInfo) -> Any:
    return None if field.is_required() else field.get_default(call_default_factory=True)


def json_schema() -> Schema:
    """Return the JSON Schema of a manifest, for editors.

    No key is required, since any key may be inherited. Rules that involve several keys are left to `runner check`.
    """
    definitions: dict[str, Schema] = {}

    def table(spec: type[Spec]) -> Schema:
        keys = {}
        for key, field, description in _fields(spec):
            table_type, default = table_type_of(field.annotation), _default(field)
            key_schema = schema_of(table_type) if _has_keys(table_type) else _value_schema(field)
            default_entry = {} if default is None or isinstance(default, Spec) else {"default": default}
            keys[key] = {**key_schema, **default_entry, **({"description": description} if description else {})}
        if not (types := _implementations(spec)):
            return {"type": "object", "properties": keys, "additionalProperties": False}
        cases = [
            {"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": schema_of(key_schema)}
            for name, key_schema in types.items()
        ]
        return {"type": "object", "properties": {**keys, "type": {"enum": [*types]}}, "allOf": cases}

    def schema_of(table_type: TableType) -> Schema:
        if isinstance(table_type, NamedTables):
            return {"type": "object", "additionalProperties": schema_of(table_type.entry)}
        assert table_type
        if (name := f"{table_type.__module__}.{table_type.__qualname__}") not in definitions:
            definitions[name] = {}
            definitions[name] = table(table_type)
        return {"allOf": [{"$ref": f"#/definitions/{name}"}]}

    top = table(Manifest)
    top["properties"] |= {"script": table(ScriptManifest)["properties"]["script"]} | _MERGE_DIRECTIVES
    return {"$schema": "http://json-schema.org/draft-07/schema#", **top, "definitions": definitions}


def _has_keys(table_type: TableType) -> bool:
    """Return whether this is a config class, or a table of them."""
    return _has_keys(table_type.entry) if isinstance(table_type, NamedTables) else table_type is not None


def markdown() -> str:
    """Return the manifest reference as Markdown, with one section per table and per component type."""
    sections: list[str] = []
    seen: dict[type[Spec], str] = {}

    def rows(spec: type[Spec], path: str, change: Change, base: type[Spec] | None, deferred: list[Any]) -> list[str]:
        """Return the rows for a class's keys.

        Keys inherited from `base` with the same default are omitted. Tables that get a section of their own are
        appended to `deferred`.
        """
        found = []
        for key, field, description in _fields(spec):
            shared = base and key in base.keys_to_fields()
            if key == "type" or (shared and _default(field) == _default(base.model_fields[key])):  # type: ignore[union-attr]
                continue
            key_change = next((mark for mark in reversed(field.metadata) if isinstance(mark, Change)), change)
            table_type, name = table_type_of(field.annotation), f"{path}{key}"
            if not _has_keys(table_type):
                default = "required" if field.is_required() else _code(_default(field))
                values = _describe_values(_value_schema(field))
                found.append(f"| `{name}` | {values} | {default} | {description} | {key_change.name[0]} |")
                continue
            while isinstance(table_type, NamedTables):
                table_type, name = table_type.entry, f"{name}.NAME"
            assert table_type
            if table_type in seen or _implementations(table_type) or not path:
                deferred += [] if table_type in seen else [(table_type, name, key_change, description)]
                if seen.setdefault(table_type, name) != name or path:
                    found.append(f"| `{name}` | same as `[{seen[table_type]}]` | | {description} | |")
            else:
                found += rows(table_type, f"{name}.", key_change, None, deferred)
        return found

    def add(title: str, text: str, found: list[str]) -> None:
        head = ["| Key | Type | Default | Description | On resume |", "|---|---|---|---|---|"] if found else []
        sections.append("\n\n".join(filter(None, (title, text, "\n".join([*head, *found])))))

    def section(title: str, text: str, spec: type[Spec], path: str, change: Change) -> None:
        deferred: list[Any] = []
        add(title, text, rows(spec, path, change, None, deferred))
        by_class: dict[type[Spec], list[str]] = {}
        for name, implementation in _implementations(spec).items():
            by_class.setdefault(implementation, []).append(f'`"{name}"`')
        for implementation, names in by_class.items():
            add(
                f"### `{path}type` = {', '.join(names)}",
                _summary(implementation),
                rows(implementation, path, change, spec, deferred),
            )
        for table_type, name, key_change, description in deferred:
            default_type = getattr(table_type, "default_type", None)
            text = " ".join(filter(None, (description, default_type and f'The default type is `"{default_type}"`.')))
            section(f"## `[{name}]`", text, table_type, f"{name}.", key_change)

    section("## Top-level keys", "", Manifest, "", Change.TRAJECTORY)
    section("## `[script]`", _field_docstring(ScriptManifest, "script"), Script, "script.", Change.TRAJECTORY)
    return "\n\n".join(sections)


def _summary(spec: type[Spec]) -> str:
    return " ".join((vars(spec).get("__doc__") or "").split())


def _code(value: Any) -> str:
    return "" if value is None else f"`{json.dumps(round(value, 10) if isinstance(value, float) else value)}`"


def _describe_values(schema: Schema) -> str:
    """Describe the values that a JSON Schema allows, as in "integer ≥ 1"."""
    if "anyOf" in schema:
        return ", ".join(_describe_values(option) for option in schema["anyOf"] if option.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(map(_code, schema.get("enum") or [schema["const"]]))
    if schema["type"] == "array":
        return f"list of {_describe_values(schema['items']) if 'items' in schema else 'table'}"
    bounds = [f"{sign} {schema[key]:.7g}" for key, sign in _BOUNDS.items() if key in schema and schema[key] < 2**53]
    return f"{_TYPE_NAMES.get(schema['type'], schema['type'])} {' and '.join(bounds)}".strip()
