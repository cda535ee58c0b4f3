"""Reads manifests and `--set` options as layers, and merges them while remembering who stated each key."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tomli

from runner.credentials import redact
from runner.errors import UserError, suggest
from runner.manifest.fields import Shape, shape_under
from runner.plugin import Component
from runner.plugin.config.spec import Key, ManifestString
from runner.storage import Location

MAX_BYTES = 1 << 20
MAX_FILES = 100
MAX_DEPTH = 16

Table = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    source: str
    key: str
    message: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.source, self.key, self.message)))


class ManifestError(UserError):
    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        count = f"{len(self.problems)} mistake{'s' if len(self.problems) > 1 else ''}"
        super().__init__("\n".join([f"{count} in the settings:", *(f"  {problem}" for problem in self.problems)]))


@dataclass(frozen=True)
class Layer:
    source: str
    folder: str
    table: Table
    typed: dict[Key, str] = field(default_factory=dict)
    """For options: each value as it was typed, since `name=007` is text although it reads as a number."""


def shown(path: str) -> str:
    """A path as the user would type it."""
    if "://" in path:
        return redact(path)
    return path if (relative := os.path.relpath(path)).startswith("../..") else relative


def read_layers(path: str) -> list[Layer]:
    """The file's ancestors, earliest first, then the file."""
    layers: list[Layer] = []

    def visit(file: Location, children: tuple[Location, ...]) -> None:
        source = shown(file.uri)
        if file in children:
            chain = " -> ".join(shown(link.uri) for link in (*children, file))
            raise ManifestError([Problem(source, "extends", f"these files extend each other: {chain}")])
        if len(layers) + len(children) >= MAX_FILES:
            raise ManifestError([Problem(shown(path), "extends", f"reaches more than {MAX_FILES} files")])
        if children and not file.exists():
            raise ManifestError([Problem(shown(children[-1].uri), "extends", f"{source} does not exist")])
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
        reason = "is larger than 1 MiB, so it is no manifest"
    except FileNotFoundError:
        manifests = [name for name in file.parent.names() if name.endswith(".toml")]
        reason = f"does not exist. {suggest(file.name, manifests, 'Beside it') if manifests else ''}".strip()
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
    raise ManifestError([Problem(shown(file.uri), "", reason)])


def option_layer(flag: str, options: Sequence[str], problems: list[Problem]) -> Layer:
    """One layer for all `KEY=VALUE` options, so that their order matters only where they name the same key."""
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
        # TOML would read the rest of `a #1` as a comment.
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
        layer.typed[key] = text
    return layer


def _number_or_text(text: str) -> float | str:
    """People type .5 and 1., which TOML does not allow."""
    try:
        return float(text) if "." in text else text
    except ValueError:
        return text


class Merged:
    """Layers laid over each other. Tables merge, all else replaces."""

    def __init__(self, shape: Shape, layers: Sequence[Layer]) -> None:
        self.shape = shape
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
            stated = {key: value for key, value in layer.table.items() if key != "unset"}
            self._merge(self.table, stated, shape, (), layer)

    def origin(self, key: Key) -> Layer:
        """Who stated this key. For a key that nobody stated, the manifest."""
        return self._origins.get(key, self._default_origin)

    def problem(self, key: Key, message: str) -> Problem:
        return Problem(self.origin(key).source, ".".join(key), message)

    def tables_along(self, key: Key) -> Iterator[tuple[Table, Shape]]:
        """The tables that lead to a key, from the top, as far as they exist."""
        table, shape = self.table, self.shape
        for part in key:
            yield table, shape
            if not isinstance(table.get(part), dict):
                return
            table, shape = table[part], shape_under(shape, table, part)

    def read_as_typed(self, key: Key) -> bool:
        """Take an option's value as the text that was typed. False if no option gave it."""
        layer = self.origin(key)
        if key not in layer.typed:
            return False
        *_, (table, _) = self.tables_along(key)
        table[key[-1]] = ManifestString(layer.typed[key], layer.folder)
        return True

    def _unset(self, layer: Layer) -> None:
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
                hint = suggest(part, tables[-1], "Set there")
                self.problems.append(Problem(layer.source, "unset", f'"{name}" is not set. {hint}'))

    def _merge(self, base: Table, stated: Table, shape: Shape, key: Key, layer: Layer) -> None:
        if isinstance(shape, type) and issubclass(shape, Component) and "type" in stated:
            inherited = base.get("type", shape.default_type)
            if inherited is not None and inherited != stated["type"]:
                for name in base.keys() - shape.keys_to_fields().keys():
                    del base[name]
            base["type"] = stated["type"]
        for name, value in stated.items():
            self._origins[(*key, name)] = layer
            if isinstance(value, dict):
                if not isinstance(base.get(name), dict):
                    base[name] = {}
                self._merge(base[name], value, shape_under(shape, base, name), (*key, name), layer)
            else:
                base[name] = _stated(value, layer.folder)


def _stated(value: Any, folder: str) -> Any:
    if isinstance(value, list):
        return [_stated(entry, folder) for entry in value]
    # A stored run has no folder: its paths are resolved already.
    return ManifestString(value, folder) if isinstance(value, str) and folder else value


def _depth_exceeds(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return depth == 0 or any(
        _depth_exceeds(v, depth - 1) for v in (value.values() if isinstance(value, dict) else value)
    )
