"""The component registry: finds a config class by its kind and `type`, through the entry points `runner.<kind>`."""

from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from typing import Any

from pydantic import PydanticUserError

from runner.errors import UserError, suggest


@cache
def _installed() -> EntryPoints:
    return entry_points()  # type: ignore[return-value]


@cache
def registered(kind: str) -> dict[str, EntryPoint]:
    """Return the entry points of this kind by name, without importing them."""
    return {entry.name: entry for entry in _installed().select(group=f"runner.{kind}")}


def lookup(kind: str, name: str) -> Any:
    """Import and return what is registered under this name."""
    known = registered(kind)
    if name not in known:
        raise UserError(f'"{name}" is not a known {kind.replace("_", " ")}. {suggest(name, known)}')
    try:
        return known[name].load()
    except ImportError as error:
        raise UserError(f'The {kind} "{name}" is installed but cannot be imported: {error}') from error
    except PydanticUserError as error:
        if error.code != "model-field-missing-annotation":
            raise
        # pydantic's own advice, to annotate the attribute, would hide a typo.
        raise UserError(
            f'The {kind} "{name}" cannot be imported. {error.message.partition(". All")[0]}. If it should override '
            "an attribute of the base class, check its spelling. If it is a manifest key, annotate its type."
        ) from error
