"""Reads manifest files and `--set` options as layers, and merges them while tracking which layer set each key."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tomli

from runner.credentials import redact
from runner.errors import UserError, suggest
from runner.manifest.fields import TableType, child_table_type
from runner.plugin import Component
from runner.plugin.config.spec import Key, ManifestString
from runner.storage import Location

MAX_BYTES = 1 << 20
MAX_FILES = 100
MAX_DEPTH = 16

Table = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """One error in the settings. `source` is the file or option that set `key`."""

    source: str
    key: str
    message: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.source, self.key, self.message)))


class ManifestError(UserError):
    """Reports all errors in the settings together."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        count = f"{len(self.problems)} error{'s' if len(self.problems) > 1 else ''}"
        super().__init__("\n".join([f"{count} in the settings:", *(f"  {problem}" for problem in self.problems)]))

    def __reduce__(self) -> tuple[Any, ...]:
        # Rank 0 pickles its errors for the other ranks. By default, the message would be passed as `problems`.
        return type(self), (self.problems,)


@dataclass(frozen=True)
class Layer:
    """The settings from one file or one kind of option. Relative paths in them are resolved against `folder`."""

    source: str
    folder: str
    table: Table
    raw_text: dict[Key, str] = field(default_factory=dict)
    """For options, the raw text of each value. It is needed because `name=007` is a string that parses as a number."""


def display_path(path: str) -> str:
    """Return a path for display: relative to the working directory if it is nearby, or a URI without credentials."""
    if "://" in path:
        return redact(path)
    return path if (relative := os.path.relpath(path)).startswith("../..") else relative


def read_layers(path: str) -> list[Layer]:
    """Return the layers of a manifest: the files that it `extends`, in merge order, and then the file itself."""
    layers: list[Layer] = []

    def visit(file: Location, children: tuple[Location, ...]) -> None:
        source = display_path(file.uri)
        if file in children:
            chain = " -> ".join(display_path(link.uri) for link in (*children, file))
            raise ManifestError([Problem(source, "extends", f"these files extend each other: {chain}")])
        if len(layers) + len(children) >= MAX_FILES:
            raise ManifestError([Problem(display_path(path), "extends", f"reaches more than {MAX_FILES} files")])
        if children and not file.exists():
            raise ManifestError([Problem(display_path(children[-1].uri), "extends", f"{source} does not exist")])
        table = _parse(file)
        parents = table.pop("extends", [])
        parents = [parents] if isinstance(parents, str) else parents
        if not isinstance(parents, list) or not all(isinstance(p, str) and p.isprintable() for p in parents):
            raise ManifestError([Problem(source, "extends", f"found {parents!r}; expected a path or a list of paths")])
        for parent in parents:
            joined = os.path.join(file.parent.uri, os.path.expanduser(parent.replace("\\", "/")))
            visit(Location.of(joined), (*children, file))
        if children:
            table.pop("name", None)
        layers.append(Layer(source, file.parent.uri, table))

    visit(Location.of(path), ())
    return layers


def _parse(file: Location) -> Table:
    try:
        if not file.is_local:
            raise UserError(f"A manifest must be a local file, but {file} is not.")
        with open(file.uri, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) <= MAX_BYTES:
            return tomli.loads(data.decode("utf-8-sig"))
        reason = "is larger than 1 MiB, which is too large for a manifest"
    except FileNotFoundError:
        manifests = [name for name in file.parent.names() if name.endswith(".toml")]
        reason = (
            f"does not exist. {suggest(file.name, manifests, 'Manifests in that folder') if manifests else ''}".strip()
        )
    except OSError as error:
        reason = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        reason = "is not UTF-8 text. Save it as UTF-8."
    except RecursionError:
        reason = "is nested too deeply"
    except ValueError as error:
        backslash = "Unescaped '\\'" in str(error) or "hex value" in str(error)
        hint = " In a path, write / for \\ or use 'single quotes'." if backslash else ""
        reason = f"is not valid TOML: {error}.{hint}"
    raise ManifestError([Problem(display_path(file.uri), "", reason)])


def option_layer(flag: str, options: Sequence[str], problems: list[Problem]) -> Layer:
    """Parse `KEY=VALUE` options into a layer, and append any syntax errors to `problems`.

    All options share one layer, so their order matters only when they set the same key.
    """
    layer = Layer(flag, os.getcwd(), {})
    for option in options:
        name, equals, text = (part.strip() for part in option.partition("="))
        key = tuple(quoted or bare.strip() for quoted, bare in re.findall(r'(?:"([^"]+)"|([^.]*))\.', f"{name}."))
        if not equals or not all(key):
            problems.append(Problem(flag, name, "expected KEY=VALUE, such as train.steps=500"))
            continue
        try:
            (value,) = tomli.loads(f"value = {text}").values()
        except (ValueError, RecursionError):
            value = {"true": True, "false": False}.get(text.lower(), _number_or_text(text))
        # TOML would treat the end of `a #1` as a comment, so take such a value literally.
        if "#" in text and not text.startswith(('"', "'", "[", "{")):
            value = text
        table = layer.table
        for part in key[:-1]:
            if not isinstance(table.get(part), dict):
                table[part] = {}
            table = table[part]
        if key == ("unset",):
            value = [*table.get("unset", []), *(value if isinstance(value, list) else [value])]
        table[key[-1]] = value
        layer.raw_text[key] = text
    return layer


def _number_or_text(text: str) -> float | str:
    """Parse floats that TOML rejects, such as `.5` and `1.`, and return any other text unchanged."""
    try:
        return float(text) if "." in text else text
    except ValueError:
        return text


class Merged:
    """The result of merging layers in order. Tables are merged key by key, and all other values are replaced."""

    def __init__(self, table_type: TableType, layers: Sequence[Layer]) -> None:
        self.table_type = table_type
        self.table: Table = {}
        self.problems: list[Problem] = []
        self._origins: dict[Key, Layer] = {}
        self._default_origin = layers[0]
        for layer in layers:
            if _depth_exceeds(layer.table, MAX_DEPTH):
                raise ManifestError([Problem(layer.source, "", f"is nested more than {MAX_DEPTH} deep")])
            if not (layer.source.startswith("--") or layer.source.endswith("[sweep]")):
                self._default_origin = layer
            self._unset(layer)
            overrides = {key: value for key, value in layer.table.items() if key != "unset"}
            self._merge(self.table, overrides, table_type, (), layer)

    def origin(self, key: Key) -> Layer:
        """Return the layer that set this key, or the manifest's own layer if none did."""
        return self._origins.get(key, self._default_origin)

    def problem(self, key: Key, message: str) -> Problem:
        """Return a `Problem` that is attributed to the layer that set this key."""
        return Problem(self.origin(key).source, ".".join(key), message)

    def tables_along(self, key: Key) -> Iterator[tuple[Table, TableType]]:
        """Yield each table on the path from the root to `key`, with its type, stopping where the path ends."""
        table, table_type = self.table, self.table_type
        for part in key:
            yield table, table_type
            if not isinstance(table.get(part), dict):
                return
            table, table_type = table[part], child_table_type(table_type, table, part)

    def use_raw_text(self, key: Key) -> bool:
        """Replace an option's parsed value with its raw text. Return False if the key did not come from an option."""
        layer = self.origin(key)
        if key not in layer.raw_text:
            return False
        *_, (table, _) = self.tables_along(key)
        table[key[-1]] = ManifestString(layer.raw_text[key], layer.folder)
        return True

    def _unset(self, layer: Layer) -> None:
        """Delete the inherited keys that the layer lists in `unset`."""
        names = layer.table.get("unset", [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            self.problems.append(Problem(layer.source, "unset", f'found {names!r}; expected a list such as ["a.b"]'))
            return
        for name in names:
            key = tuple(name.split("."))
            tables = [table for table, _ in self.tables_along(key)]
            part = key[len(tables) - 1]
            if len(tables) == len(key) and part in tables[-1]:
                del tables[-1][part]
                self._origins.pop(key, None)
            else:
                hint = suggest(part, tables[-1], "Keys that are set")
                self.problems.append(Problem(layer.source, "unset", f'"{name}" is not set. {hint}'))

    def _merge(self, base: Table, overrides: Table, table_type: TableType, key: Key, layer: Layer) -> None:
        # When a component's type changes, drop the inherited keys that were specific to the previous type.
        if isinstance(table_type, type) and issubclass(table_type, Component) and "type" in overrides:
            inherited = base.get("type", table_type.default_type)
            if inherited is not None and inherited != overrides["type"]:
                for name in base.keys() - table_type.keys_to_fields().keys():
                    del base[name]
            base["type"] = overrides["type"]
        for name, value in overrides.items():
            self._origins[(*key, name)] = layer
            if isinstance(value, dict):
                if not isinstance(base.get(name), dict):
                    base[name] = {}
                self._merge(base[name], value, child_table_type(table_type, base, name), (*key, name), layer)
            else:
                base[name] = _with_folder(value, layer.folder)


def _with_folder(value: Any, folder: str) -> Any:
    """Attach `folder` to the strings in a value, so that relative paths can be resolved during validation."""
    if isinstance(value, list):
        return [_with_folder(entry, folder) for entry in value]
    # The layer of a stored run has no folder, because its paths are already absolute.
    return ManifestString(value, folder) if isinstance(value, str) and folder else value


def _depth_exceeds(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return depth == 0 or any(
        _depth_exceeds(v, depth - 1) for v in (value.values() if isinstance(value, dict) else value)
    )
