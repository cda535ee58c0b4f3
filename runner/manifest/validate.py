"""Validates merged layers against a config class, and reports every error with its file, key and a suggested fix."""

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
from runner.manifest.fields import NamedTables, TableType, child_table_type, concrete_spec, table_type_of
from runner.manifest.layers import Merged, Problem
from runner.plugin import Component, Manifest, Spec
from runner.plugin.config.launch import looks_secret
from runner.plugin.config.spec import Key

_EXPECTED = {
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "a string in quotes",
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
    """Return the validated config and a list of errors.

    If there are errors, the config is partial: reading an invalid key raises `AttributeError`. When `spec` is only one
    table of a manifest, pass the whole `manifest`, which the `check_*` rules receive.
    """
    value, errors = _try_validate(spec, merged)
    string_keys = [_key_of(error, merged) for error in errors if _wants_text(error)]
    if sum(merged.use_raw_text(key) for key in string_keys):
        value, errors = _try_validate(spec, merged)
    if errors:
        value = _partial_config(spec, merged.table)

    rule_errors = min(
        (list(_rule_errors(each, manifest, partial=bool(errors))) for each in _micro_batch_candidates(value)), key=len
    )
    if _has_auto_micro_batch(value) and "model" in vars(value) and not value.model.has_largest_sample:
        message = 'found "auto", but this model defines no largest sample to estimate memory from. Set a number.'
        rule_errors.append((("train", "micro_batch"), message))
    return value, [
        *merged.problems,
        *_explain(errors, merged),
        *(merged.problem(*rule_error) for rule_error in rule_errors),
    ]


def _wants_text(error: ErrorDetails) -> bool:
    """Return whether a key needs a string. A list with a wrong entry does not: as a string it would be no better."""
    return error["type"] == "string_type" and not isinstance(error["loc"][-1], int)


def micro_batch_sizes(manifest: Manifest) -> list[int]:
    """Return the sizes that `micro_batch = "auto"` may choose from, in ascending order.

    These are the sizes that pass all `check_*` rules and that waste the least computation on idle ranks.
    """
    train, ranks = manifest.train, manifest.parallel.data_size
    allowed = [
        each.train.micro_batch
        for each in _micro_batch_candidates(manifest)
        if not any(_rule_errors(each, None, partial=False))
    ]
    rows_per_rank = {size: math.ceil(train.global_batch / size / ranks) * size for size in allowed}
    return [size for size in allowed if rows_per_rank[size] == min(rows_per_rank.values())]


def _has_auto_micro_batch(value: Any) -> bool:
    return isinstance(value, Manifest) and getattr(vars(value).get("train"), "micro_batch", None) == "auto"


def _micro_batch_candidates(value: Any) -> list[Any]:
    """Return one config for each size that `micro_batch = "auto"` could take, or else just `value`.

    The `check_*` rules need a number. The config is valid if any of the candidates passes them.
    """
    if not _has_auto_micro_batch(value):
        return [value]
    return [value.with_values("train", micro_batch=size) for size in getattr(value.train, "divisors", [1])]


def _rule_errors(value: Any, manifest: Spec | None, *, partial: bool) -> Iterator[tuple[Key, str]]:
    """Yield the errors from all `check_*` rules. With `partial`, skip any rule that reads an invalid key."""
    for table_key, table in _tables(value, ()):
        for rule in [getattr(table, name) for name in dir(type(table)) if name.startswith("check_")]:
            with contextlib.suppress(*([AttributeError] if partial else [])):
                for key, message in rule(manifest or value):
                    start = () if key.startswith("/") else table_key
                    yield (*start, *key.lstrip("/").split(".")), message


def _try_validate(spec: type[Spec], merged: Merged) -> tuple[Any, list[ErrorDetails]]:
    try:
        return spec.model_validate(merged.table), []
    except ValidationError as error:
        return None, error.errors()


def _tables(value: Any, key: Key) -> Iterator[tuple[Key, Spec]]:
    """Yield every nested config, with its key."""
    if isinstance(value, Spec):
        yield key, value
        for child, name in value.keys_to_fields().items():
            yield from _tables(vars(value).get(name), (*key, child))
    elif isinstance(value, dict):
        for child, entry in value.items():
            yield from _tables(entry, (*key, child))


def _partial_config(table_type: TableType, table: Any) -> Any:
    """Build a partial config from the valid keys of an invalid table, so that the rules on those keys can still run."""
    if not isinstance(table, dict):
        raise UserError
    if isinstance(table_type, NamedTables):
        return {
            name: _partial_config(table_type.entry, entry) if table_type.entry else str(entry)
            for name, entry in table.items()
        }
    assert table_type is not None
    spec = table_type.concrete(table)
    if issubclass(table_type, Component):
        table = {"type": table_type.default_type, **table}
    partial = spec.model_construct()
    for key, name in spec.keys_to_fields().items():
        if key in table:
            field = spec.model_fields[name]
            vars(partial).pop(name, None)
            with contextlib.suppress(UserError, ValidationError):
                if (inner := table_type_of(field.annotation)) is not None:
                    vars(partial)[name] = _partial_config(inner, table[key])
                else:
                    annotation: Any = Annotated[field.annotation, *field.metadata, None]
                    adapter = TypeAdapter(annotation, config=ConfigDict(strict=True, allow_inf_nan=False))
                    vars(partial)[name] = adapter.validate_python(table[key])
    return partial


def _key_of(error: ErrorDetails, merged: Merged) -> Key:
    """Return the manifest key of a pydantic error, without the list indices and union branches in its location."""
    location = tuple(map(str, error["loc"]))
    key = location[: len(list(merged.tables_along(location)))]
    if error["type"] == "component_type":
        return (*location, "type")
    # If a table was given where a plain value belongs, report the table's key rather than a key inside it.
    table_types = [table_type for _, table_type in merged.tables_along(key)]
    return key[: table_types.index(None)] if None in table_types else key


def _explain(errors: list[ErrorDetails], merged: Merged) -> Iterator[Problem]:
    """Convert pydantic's errors into one `Problem` per key."""
    by_key: dict[Key, list[ErrorDetails]] = defaultdict(list)
    for error in errors:
        by_key[_key_of(error, merged)].append(error)
    for key, found in by_key.items():
        yield merged.problem(key, _message(key, found, merged))


def _message(key: Key, errors: list[ErrorDetails], merged: Merged) -> str:
    """Return the message for one key: what was found, what was expected, and a hint if there is one."""
    first = errors[0]
    if first["type"] == "component_type":
        return first["msg"]
    *_, (table, table_type) = merged.tables_along(key)
    inner = first["loc"][len(key) :]
    if inner and first["type"] in ("missing", "extra_forbidden"):
        fault = "lacks the" if first["type"] == "missing" else "has the unknown"
        return f'entry {int(inner[0]) + 1} {fault} key "{inner[-1]}".'
    if first["type"] == "missing":
        return (
            f"is missing. Add the table [{'.'.join(key)}]."
            if child_table_type(table_type, table, key[-1])
            else "is missing."
        )
    if first["type"] == "extra_forbidden":
        assert isinstance(table_type, type)
        return f"unknown key. {_unknown_key_hint(key[-1], concrete_spec(table_type, table), merged)}"

    value = first["input"]
    # Among the branches of a union, one whose type matched has the most specific error.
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
    hint = suggest(name, spec.keys_to_fields(), "Valid keys")
    if hint.startswith("Did"):
        return hint
    if name in ("extends", "unset"):
        return f'"{name}" belongs at the top of a manifest, above its first table.'
    candidates = [".".join(key) for key in _known_keys(merged.table_type, merged.table, ()) if key[-1] == name]
    return f'Did you mean "{min(candidates, key=len)}"?' if candidates else hint


def _known_keys(table_type: TableType, table: Any, key: Key) -> Iterator[Key]:
    if isinstance(table_type, type):
        table = table if isinstance(table, dict) else {}
        for child in concrete_spec(table_type, table).keys_to_fields():
            yield (*key, child)
            yield from _known_keys(child_table_type(table_type, table, child), table.get(child), (*key, child))


def _quoted(key: Key, value: Any) -> str:
    """Format a value for an error message, shortened, and hidden if it may be secret."""
    if isinstance(value, dict):
        return "a table"
    text = json.dumps(value, default=str, ensure_ascii=False)
    if re.search(r"://[^/]*@", text) or (key[-2:-1] == ("env",) and looks_secret(key[-1])) or key[-1] == "secrets":
        return "(not shown)"
    return text if len(text) <= 80 else f"{text[:77]}..."
