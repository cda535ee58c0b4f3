"""Prevents bitsandbytes from downloading code.

On a CPU with AVX512-BF16, importing bitsandbytes fetches an unpinned kernel from the Hugging Face Hub and runs it.
runner never calls that kernel. diffusers imports bitsandbytes too, so the import itself is intercepted.
"""

from __future__ import annotations

import logging
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_IMPORTER, _DOWNLOADER = "bitsandbytes.backends.cpu.ops", "kernels"


class _Finder:
    """An import hook that makes the `kernels` package unavailable while bitsandbytes' CPU backend is imported."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _IMPORTER else None
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_without_downloader(module: ModuleType) -> None:
            modules: dict[str, Any] = sys.modules
            previous, modules[_DOWNLOADER] = modules.get(_DOWNLOADER), None
            try:
                load(module)
            finally:
                del modules[_DOWNLOADER]
                modules.update({_DOWNLOADER: previous} if previous else {})

        spec.loader.exec_module = load_without_downloader
        return spec


def block_download() -> None:
    """Install the import hook. Call this before anything imports bitsandbytes."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
        # Silence its warning, which advises installing the `kernels` package.
        logging.getLogger(_IMPORTER).setLevel(logging.ERROR)
