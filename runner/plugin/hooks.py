"""Catches misspelt overrides, which Python would accept as new methods that nothing ever calls."""

from __future__ import annotations

import difflib
from typing import Any

from runner.errors import UserError

_SIMILARITY = 0.8


def report_misspelling(message: str) -> None:
    raise UserError(message)


def check_overrides(cls: type) -> None:
    """Report a new method whose name is a near miss of a hook that the class leaves at its default."""
    inherited = {name for base in cls.__mro__[1:] for name in vars(base)}
    owners = {name: base for base in reversed(cls.__mro__) for name in vars(base) if not name.startswith("_")}
    defaults = [
        name
        for name, owner in owners.items()
        if owner is not cls and owner.__module__.startswith("runner.plugin.") and not name.startswith("check_")
    ]
    for name, value in vars(cls).items():
        if name in inherited or name.startswith(("_", "check_")) or not callable(value):
            continue
        for hook in difflib.get_close_matches(name, defaults, cutoff=_SIMILARITY):
            # A longer or shorter name, such as `load` beside `unload`, is another word and not a typo.
            if abs(len(name) - len(hook)) <= 1:
                report_misspelling(
                    f"{cls.__module__}.{cls.__qualname__} defines `{name}`, which runner never calls. "
                    f"Did you mean `{hook}`? If it is your own helper, name it `_{name}`."
                )


class CheckedOverrides:
    """Mixin that runs `check_overrides` on every subclass outside this package."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("runner.plugin."):
            check_overrides(cls)
