"""Keeps bitsandbytes from downloading code.

On a CPU with AVX512-BF16, importing it fetches an unpinned kernel from the hub and runs it. We never call that kernel.
diffusers imports bitsandbytes too, so this acts on the import itself.
"""

from __future__ import annotations

import logging
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_IMPORTER, _DOWNLOADER = "bitsandbytes.backends.cpu.ops", "kernels"


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _IMPORTER else None
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_without_downloader(module: ModuleType) -> None:
            modules: dict[str, Any] = sys.modules
            earlier, modules[_DOWNLOADER] = modules.get(_DOWNLOADER), None
            try:
                load(module)
            finally:
                del modules[_DOWNLOADER]
                modules.update({_DOWNLOADER: earlier} if earlier else {})

        spec.loader.exec_module = load_without_downloader
        return spec


def block_download() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
        # It would advise installing the downloader.
        logging.getLogger(_IMPORTER).setLevel(logging.ERROR)
