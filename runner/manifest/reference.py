"""All keys of the installed specs, as a JSON Schema for editors and as the tables of docs/reference.md."""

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

from runner.manifest.fields import NamedTables, Shape, shape_of
from runner.plugin import Component, Manifest, Spec
from runner.plugin.config import registry
from runner.plugin.config.spec import Change

Schema = dict[str, Any]

_TEXTS = {"type": "array", "items": {"type": "string"}}
_BEFORE_MERGING = {
    "extends": {"anyOf": [{"type": "string"}, _TEXTS], "description": "The manifests that this one is laid over."},
    "unset": {**_TEXTS, "description": "Inherited keys to remove."},
    "sweep": {"type": "object", "description": "Keys with lists of values. Every combination is a run."},
}
_WORDS = {"integer": "integer", "boolean": "true, false", "string": "text", "object": "table"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


@cache
def _own_notes(spec: type) -> dict[str, str]:
    """The text that follows each field in the class's source."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(spec))).body
    except (OSError, TypeError):
        return {}
    return {
        ast.unparse(field.target): " ".join(str(note.value.value).split())
        for field, note in itertools.pairwise(getattr(definition, "body", ()))
        if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr) and isinstance(note.value, ast.Constant)
    }


def _note(spec: type[Spec], name: str) -> str:
    return next(filter(None, (_own_notes(base).get(name) for base in spec.__mro__ if issubclass(base, Spec))), "")


def _fields(spec: type[Spec]) -> Iterator[tuple[str, FieldInfo, str]]:
    spec.model_rebuild()
    for key, name in spec.keys_to_fields().items():
        yield key, spec.model_fields[name], _note(spec, name)


def _types(spec: type[Spec]) -> dict[str, type[Spec]]:
    if not (issubclass(spec, Component) and "kind" in vars(spec)):
        return {}
    return {name: registry.lookup(spec.kind, name) for name in sorted(registry.registered(spec.kind))}


def _plain(field: FieldInfo) -> Schema:
    annotation: Any = Annotated[field.annotation, *field.metadata, None]
    schema = TypeAdapter(annotation).json_schema()
    # What refers to definitions is a list of tables, or any JSON.
    return {"type": schema["type"]} if "$defs" in schema else schema


def _default(field: FieldInfo) -> Any:
    return None if field.is_required() else field.get_default(call_default_factory=True)


def json_schema() -> Schema:
    """No key is required, since any may be inherited. Rules over several keys are left to `runner check`."""
    definitions: dict[str, Schema] = {}

    def table(spec: type[Spec]) -> Schema:
        keys = {}
        for key, field, note in _fields(spec):
            shape, default = shape_of(field.annotation), _default(field)
            own = of_shape(shape) if _has_keys(shape) else _plain(field)
            stated = {} if default is None or isinstance(default, Spec) else {"default": default}
            keys[key] = {**own, **stated, **({"description": note} if note else {})}
        if not (types := _types(spec)):
            return {"type": "object", "properties": keys, "additionalProperties": False}
        cases = [
            {"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": of_shape(own)}
            for name, own in types.items()
        ]
        return {"type": "object", "properties": {**keys, "type": {"enum": [*types]}}, "allOf": cases}

    def of_shape(shape: Shape) -> Schema:
        if isinstance(shape, NamedTables):
            return {"type": "object", "additionalProperties": of_shape(shape.entry)}
        assert shape
        if (name := f"{shape.__module__}.{shape.__qualname__}") not in definitions:
            definitions[name] = {}
            definitions[name] = table(shape)
        return {"allOf": [{"$ref": f"#/definitions/{name}"}]}

    top = table(Manifest)
    top["properties"] |= _BEFORE_MERGING
    return {"$schema": "http://json-schema.org/draft-07/schema#", **top, "definitions": definitions}


def _has_keys(shape: Shape) -> bool:
    return _has_keys(shape.entry) if isinstance(shape, NamedTables) else shape is not None


def markdown() -> str:
    sections: list[str] = []
    seen: dict[type[Spec], str] = {}

    def rows(spec: type[Spec], path: str, change: Change, skipped: type[Spec] | None, later: list[Any]) -> list[str]:
        found = []
        for key, field, note in _fields(spec):
            shared = skipped and key in skipped.keys_to_fields()
            if key == "type" or (shared and _default(field) == _default(skipped.model_fields[key])):  # type: ignore[union-attr]
                continue
            own = next((mark for mark in reversed(field.metadata) if isinstance(mark, Change)), change)
            shape, name = shape_of(field.annotation), f"{path}{key}"
            if not _has_keys(shape):
                default = "required" if field.is_required() else _code(_default(field))
                found.append(f"| `{name}` | {_in_words(_plain(field))} | {default} | {note} | {own.name[0]} |")
                continue
            while isinstance(shape, NamedTables):
                shape, name = shape.entry, f"{name}.NAME"
            assert shape
            if shape in seen or _types(shape) or not path:
                later += [] if shape in seen else [(shape, name, own, note)]
                if seen.setdefault(shape, name) != name or path:
                    found.append(f"| `{name}` | as `[{seen[shape]}]` | | {note} | |")
            else:
                found += rows(shape, f"{name}.", own, None, later)
        return found

    def add(title: str, text: str, found: list[str]) -> None:
        head = ["| Key | Takes | Default | Meaning | |", "|---|---|---|---|---|"] if found else []
        sections.append("\n\n".join(filter(None, (title, text, "\n".join([*head, *found])))))

    def section(title: str, text: str, spec: type[Spec], path: str, change: Change) -> None:
        later: list[Any] = []
        add(title, text, rows(spec, path, change, None, later))
        by_class: dict[type[Spec], list[str]] = {}
        for name, own in _types(spec).items():
            by_class.setdefault(own, []).append(f'`"{name}"`')
        for own, names in by_class.items():
            add(f"### `{path}type` = {', '.join(names)}", _summary(own), rows(own, path, change, spec, later))
        for shape, name, own, note in later:
            usual = getattr(shape, "default_type", None)
            text = " ".join(filter(None, (note, usual and f'The default type is `"{usual}"`.')))
            section(f"## `[{name}]`", text, shape, f"{name}.", own)

    section("## At the top", "", Manifest, "", Change.TRAJECTORY)
    return "\n\n".join(sections)


def _summary(spec: type[Spec]) -> str:
    return " ".join((vars(spec).get("__doc__") or "").split())


def _code(value: Any) -> str:
    return "" if value is None else f"`{json.dumps(round(value, 10) if isinstance(value, float) else value)}`"


def _in_words(schema: Schema) -> str:
    if "anyOf" in schema:
        return ", ".join(_in_words(option) for option in schema["anyOf"] if option.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(map(_code, schema.get("enum") or [schema["const"]]))
    if schema["type"] == "array":
        return f"list of {_in_words(schema['items']) if 'items' in schema else 'table'}"
    bounds = [f"{sign} {schema[key]:.7g}" for key, sign in _BOUNDS.items() if key in schema and schema[key] < 2**53]
    return f"{_WORDS.get(schema['type'], schema['type'])} {' and '.join(bounds)}".strip()
