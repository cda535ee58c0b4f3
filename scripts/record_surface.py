"""Adds today's commands, flags, manifest keys and public API to tests/stored/surface.txt. It removes nothing."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from runner import api, plugin
from runner.cli.app import app
from runner.manifest.fields import NamedTables, TableType, table_type_of
from runner.plugin import Component, Manifest
from runner.plugin.config import registry
from runner.plugin.config.script import Script

FILE = Path(__file__).parents[1] / "tests/stored/surface.txt"


def _commands(command: Any, name: str) -> Iterator[str]:
    yield name
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    yield from (f"{name} argument {number}: {parameter.name}" for number, parameter in enumerate(arguments, 1))
    yield from (f"{name} {flag}" for option in command.params if option not in arguments for flag in option.opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{name} {word}")


def _keys(shape: TableType, path: str, seen: set[Any]) -> Iterator[str]:
    if isinstance(shape, NamedTables):
        yield from _keys(shape.entry, f"{path}NAME.", seen)
    elif shape and shape not in seen:
        seen.add(shape)
        for key, name in shape.keys_to_fields().items():
            yield f"key {path}{key}"
            yield from _keys(table_type_of(shape.model_fields[name].annotation), f"{path}{key}.", seen)
        if issubclass(shape, Component) and "kind" in vars(shape):
            for name, entry in sorted(registry.registered(shape.kind).items()):
                if entry.value.startswith("runner."):
                    shared = {f"key {shape.kind}:{name}.{key}" for key in shape.keys_to_fields()}
                    yield f"type {shape.kind}:{name}"
                    yield from set(_keys(entry.load(), f"{shape.kind}:{name}.", seen)) - shared


def _functions() -> Iterator[str]:
    public = {name: getattr(api, name) for name in api.__all__}
    public |= {f"Handle.{name}": member for name, member in vars(api.Handle).items() if not name.startswith("_")}
    for name, member in public.items():
        yield from _signature(f"api.{name}", member)


def _plugin_api() -> Iterator[str]:
    for name in plugin.__all__:
        yield from _signature(f"plugin.{name}", value := getattr(plugin, name))
        if inspect.isclass(value) and value.__module__.startswith("runner."):
            for member in {*vars(value), *inspect.get_annotations(value)} - {"model_config"}:
                if not member.startswith("_"):
                    found = vars(value).get(member)
                    yield from _signature(f"plugin.{name}.{member}", getattr(found, "__func__", found))


def _signature(name: str, value: Any) -> Iterator[str]:
    yield name
    parameters = inspect.signature(value).parameters.values() if inspect.isfunction(value) else ()
    for number, parameter in enumerate(parameters, 1):
        yield f"{name} {'keyword' if parameter.kind is parameter.KEYWORD_ONLY else number}: {parameter.name}"


def surface() -> set[str]:
    return {
        *_commands(typer.main.get_command(app), "runner"),
        *_keys(Manifest, "", set()),
        *_keys(Script, "script.", set()),
        *_functions(),
        *_plugin_api(),
    }


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in sorted(surface() | set(FILE.read_text().splitlines()))))
