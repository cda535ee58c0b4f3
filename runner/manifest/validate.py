"""Turns merged layers into a spec, or into every mistake at once, each with its file, key and a way out."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from runner.errors import UserError, suggest
from runner.manifest.fields import NamedTables, Shape, described_by, shape_of, shape_under
from runner.manifest.layers import Merged, Problem
from runner.plugin import Component, Manifest, Spec
from runner.plugin.config.launch import looks_secret
from runner.plugin.config.spec import Key

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text in quotes",
    "list_type": "a list such as [a, b]",
    "dict_type": "a table",
    "model_type": "a table",
    "finite_number": "a finite number",
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "literal_error": "{expected}",
    "too_short": "a list of at least {min_length}",
    "too_long": "a list of at most {max_length}",
    "string_pattern_mismatch": "a name that matches {pattern}",
}


def validate(spec: type[Spec], merged: Merged, manifest: Spec | None = None) -> tuple[Any, list[Problem]]:
    """The spec and its mistakes. With mistakes it is partial: reading a wrong key raises AttributeError.

    Rules see `manifest`, where the spec is only one table of it.
    """
    value, errors = _try(spec, merged)
    wants_text = [_key_of(error, merged) for error in errors if error["type"] == "string_type"]
    if sum(merged.read_as_typed(key) for key in wants_text):
        value, errors = _try(spec, merged)
    if errors:
        value = _salvage(spec, merged.table)

    conflicts = min((list(_conflicts(each, manifest, partial=bool(errors))) for each in _as_rules_see(value)), key=len)
    if _has_auto_micro_batch(value) and "model" in vars(value) and not value.model.has_largest_sample:
        message = 'found "auto", but this model gives no largest sample to estimate its memory from. Give a number.'
        conflicts.append((("train", "micro_batch"), message))
    return value, [*merged.problems, *_explain(errors, merged), *(merged.problem(*conflict) for conflict in conflicts)]


def micro_batch_sizes(manifest: Manifest) -> list[int]:
    """What "auto" may choose, in rising order: the sizes that all rules allow and that leave the fewest ranks idle."""
    train, ranks = manifest.train, manifest.parallel.data_size
    allowed = [
        each.train.micro_batch for each in _as_rules_see(manifest) if not any(_conflicts(each, None, partial=False))
    ]
    computed = {size: math.ceil(train.global_batch / size / ranks) * size for size in allowed}
    return [size for size in allowed if computed[size] == min(computed.values())]


def _has_auto_micro_batch(value: Any) -> bool:
    return isinstance(value, Manifest) and getattr(vars(value).get("train"), "micro_batch", None) == "auto"


def _as_rules_see(value: Any) -> list[Any]:
    """Rules need a number, so "auto" stands for each micro-batch that it might be. One of them must pass."""
    if not _has_auto_micro_batch(value):
        return [value]
    return [value.with_values("train", micro_batch=size) for size in getattr(value.train, "divisors", [1])]


def _conflicts(value: Any, manifest: Spec | None, *, partial: bool) -> Iterator[tuple[Key, str]]:
    for table_key, table in _tables(value, ()):
        for rule in [getattr(table, name) for name in dir(type(table)) if name.startswith("check_")]:
            with contextlib.suppress(*([AttributeError] if partial else [])):
                for key, message in rule(manifest or value):
                    start = () if key.startswith("/") else table_key
                    yield (*start, *key.lstrip("/").split(".")), message


def _try(spec: type[Spec], merged: Merged) -> tuple[Any, list[ErrorDetails]]:
    try:
        return spec.model_validate(merged.table), []
    except ValidationError as error:
        return None, error.errors()


def _tables(value: Any, key: Key) -> Iterator[tuple[Key, Spec]]:
    if isinstance(value, Spec):
        yield key, value
        for child, name in value.keys_to_fields().items():
            yield from _tables(vars(value).get(name), (*key, child))
    elif isinstance(value, dict):
        for child, entry in value.items():
            yield from _tables(entry, (*key, child))


def _salvage(shape: Shape, table: Any) -> Any:
    """As much of a wrong table as is right, so that the rules over those keys can still run."""
    if not isinstance(table, dict):
        raise UserError
    if isinstance(shape, NamedTables):
        return {name: _salvage(shape.entry, entry) if shape.entry else str(entry) for name, entry in table.items()}
    assert shape is not None
    spec = shape.concrete(table)
    if issubclass(shape, Component):
        table = {"type": shape.default_type, **table}
    partial = spec.model_construct()
    for key, name in spec.keys_to_fields().items():
        if key in table:
            field = spec.model_fields[name]
            vars(partial).pop(name, None)
            with contextlib.suppress(UserError, ValidationError):
                if (inner := shape_of(field.annotation)) is not None:
                    vars(partial)[name] = _salvage(inner, table[key])
                else:
                    annotation: Any = Annotated[field.annotation, *field.metadata, None]
                    adapter = TypeAdapter(annotation, config=ConfigDict(strict=True, allow_inf_nan=False))
                    vars(partial)[name] = adapter.validate_python(table[key])
    return partial


def _key_of(error: ErrorDetails, merged: Merged) -> Key:
    """The error's place, without the list positions and union branches that pydantic appends."""
    place = tuple(map(str, error["loc"]))
    key = place[: len(list(merged.tables_along(place)))]
    if error["type"] == "component_type":
        return (*place, "type")
    # A table where a plain value belongs is itself the mistake.
    shapes = [shape for _, shape in merged.tables_along(key)]
    return key[: shapes.index(None)] if None in shapes else key


def _explain(errors: list[ErrorDetails], merged: Merged) -> Iterator[Problem]:
    by_key: dict[Key, list[ErrorDetails]] = defaultdict(list)
    for error in errors:
        by_key[_key_of(error, merged)].append(error)
    for key, found in by_key.items():
        yield merged.problem(key, _message(key, found, merged))


def _message(key: Key, errors: list[ErrorDetails], merged: Merged) -> str:
    first = errors[0]
    if first["type"] == "component_type":
        return first["msg"]
    *_, (table, shape) = merged.tables_along(key)
    inner = first["loc"][len(key) :]
    if inner and first["type"] in ("missing", "extra_forbidden"):
        fault = "lacks the" if first["type"] == "missing" else "has the unknown"
        return f'entry {int(inner[0]) + 1} {fault} key "{inner[-1]}".'
    if first["type"] == "missing":
        return f"is missing. Add the table [{'.'.join(key)}]." if shape_under(shape, table, key[-1]) else "is missing."
    if first["type"] == "extra_forbidden":
        assert isinstance(shape, type)
        return f"unknown key. {_unknown_key_hint(key[-1], described_by(shape, table), merged)}"

    value = first["input"]
    # Of a union's branches, one that got past the type says the most.
    errors = [error for error in errors if not error["type"].endswith("_type")] or errors
    wanted = [_EXPECTED[e["type"]].format(**e.get("ctx", {})) for e in errors if e["type"] in _EXPECTED]
    if not wanted:
        return f"found {_quoted(key, value)}; {first['msg'].removeprefix('Value error, ')}."
    expected = " or ".join(dict.fromkeys(wanted)).replace("'", '"')
    hint = ""
    if isinstance(value, str) and any(error["type"] == "literal_error" for error in errors):
        near = suggest(value, re.findall(r'"(.*?)"', expected))
        hint = f" {near}" if near.startswith("Did") else ""
    elif isinstance(value, str) and re.fullmatch(r"[-+]?[\d_.]+([eE][-+]?\d+)?|true|false", value):
        hint = " Leave out the quotes."
    elif isinstance(value, float) and value.is_integer() and first["type"] == "int_type":
        hint = f" Write {int(value)}."
    return f"found {_quoted(key, value)}; expected {expected}.{hint}"


def _unknown_key_hint(name: str, spec: type[Spec], merged: Merged) -> str:
    if name in spec.key_hints:
        return spec.key_hints[name]
    hint = suggest(name, spec.keys_to_fields(), "The keys here")
    if hint.startswith("Did"):
        return hint
    if name in ("extends", "unset"):
        return f'"{name}" belongs at the top of a manifest, above its first table.'
    places = [".".join(key) for key in _known_keys(merged.shape, merged.table, ()) if key[-1] == name]
    return f'Did you mean "{min(places, key=len)}"?' if places else hint


def _known_keys(shape: Shape, table: Any, key: Key) -> Iterator[Key]:
    if isinstance(shape, type):
        table = table if isinstance(table, dict) else {}
        for child in described_by(shape, table).keys_to_fields():
            yield (*key, child)
            yield from _known_keys(shape_under(shape, table, child), table.get(child), (*key, child))


def _quoted(key: Key, value: Any) -> str:
    if isinstance(value, dict):
        return "a table"
    text = json.dumps(value, default=str, ensure_ascii=False)
    if re.search(r"://[^/]*@", text) or (key[-2:-1] == ("env",) and looks_secret(key[-1])) or key[-1] == "secrets":
        return "(not shown)"
    return text if len(text) <= 80 else f"{text[:77]}..."
