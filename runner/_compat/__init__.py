"""Keeps plugins that were written for release 47e6508 working. No other code needs to know of this package.

An import hook does two things. It serves the old modules of moved.toml, whose names forward to today's. And it applies
members.py to today's modules as they are imported, which adds the old method and attribute names.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from runner._compat.members import PATCHES

_OLD_PACKAGES = ("runner.data.media", "runner.train.weights")


def install() -> None:
    sys.meta_path.insert(0, _Patcher())
    # Last, so that it is asked only for modules that do not exist.
    sys.meta_path.append(_Forwarder())


class _Patcher:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in PATCHES or not (spec := PathFinder.find_spec(name, path)):
            return None
        spec.loader = _PatchingLoader(name, spec.origin or "")
        return spec


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        PATCHES[module.__name__](module)


class _Forwarder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.startswith("runner.") and (name in _OLD_PACKAGES or name in _moved()):
            loader: Any = self
            return ModuleSpec(name, loader, is_package=name in _OLD_PACKAGES)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = {
            entry.partition("=")[0]: (home, entry.rpartition("=")[2])
            for home, entries in _moved().get(module.__name__, {}).items()
            for entry in entries
        }

        # Name by name, so that a module that loaded no torch still loads none.
        def forward(name: str) -> Any:
            if name not in homes:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            home, new = homes[name]
            return getattr(__import__(home, fromlist=[new]), new)

        vars(module).update(__getattr__=forward, __all__=list(homes), __dir__=lambda: list(homes))
        # A method that looks like a misspelt hook was no error in that release.
        vars(importlib.import_module("runner.plugin.hooks"))["report_misspelling"] = warnings.warn


@cache
def _moved() -> dict[str, dict[str, list[str]]]:
    import tomli

    return tomli.loads(Path(__file__).with_name("moved.toml").read_text("utf-8"))
