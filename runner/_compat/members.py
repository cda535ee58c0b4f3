"""Gives today's classes and functions the method, attribute and keyword names that they had in release 47e6508."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

_KEYWORDS = {
    "coding": "quantization",
    "measures": "sample_shape",
    "outlines": "meta_tensors",
    "pins": "revisions",
    "samples": "data",
    "shape": "table_type",
    "slot": "micro_batch",
    "survey": "stats",
}


def _model(module: Any) -> None:
    sources = dict.fromkeys(("pretrained_weights", "import_weights", "adapt_weights"), "as_weight_source")
    hooks = {"row_encoder": "data_module", "imported": "import_weights", "adapted": "adapt_weights"}
    _on_subclass(module.ModelSpec, hooks=hooks, results=sources)


def _objective(module: Any) -> None:
    hooks = {"further_networks": "auxiliary_networks", "largest_slot": "largest_micro_batch"}
    _on_subclass(module.ObjectiveSpec, hooks=hooks, results={"build": "as_objective"})


def _sampler(module: Any) -> None:
    _on_subclass(module.SamplerSpec, results={"build": "as_sampler"})


def _data(module: Any) -> None:
    _on_subclass(module.DataModule, hooks={"survey": "compute_stats"}, results={"dataset": "as_dataset"})
    _alias(module.DataModule, survey_identity="stats_identity")
    for row in (module.EncodedRow, module.LoadedRow):
        _alias(row, measures="sample_shape")
        row.__new__ = staticmethod(_with_old_arguments(row.__new__))
        row._replace = _with_old_arguments(row._replace, row._fields)


def _weights(module: Any) -> None:
    for name in ("ChainedWeights", "InMemoryWeights", "RenamedWeights", "CastWeights", "MergedLora"):
        source = getattr(module, name)
        _alias(source, outlines="meta_tensors")
        source.__init__ = _with_old_arguments(source.__init__)
    _wrap_functions(module, "read_tensors", "batches", "state_dict_in")


def _shards(module: Any) -> None:
    _alias(module.Shard, take="copy_from", coding="quantization")


def _draws(module: Any) -> None:
    module.Draws.__init__ = _with_old_arguments(module.Draws.__init__)


PATCHES: dict[str, Callable[[Any], None]] = {
    "runner.checkpoint.names": lambda module: _wrap_functions(module, "as_main", "of_main", "with_shared_adapters"),
    "runner.data.prepared": lambda module: _alias(module.IndexedData, shelves="feature_caches"),
    "runner.distributed.shards": _shards,
    "runner.hub.files": lambda module: _alias(module.WeightsFile, outlines="meta_tensors"),
    "runner.hub.weights": _weights,
    "runner.manifest.fields": lambda module: _wrap_functions(module, "concrete_spec", "child_table_type"),
    "runner.plugin.config.manifest": lambda module: _alias(module.Train, slots="micro_batches"),
    "runner.plugin.config.model": _model,
    "runner.plugin.config.objective": _objective,
    "runner.plugin.config.sampler": _sampler,
    "runner.plugin.data": _data,
    "runner.plugin.draws": _draws,
}
"""By module, what is done to it right after it is imported."""


def _alias(cls: type, **names: str) -> None:
    """Make each old attribute read and write the new one. Where a subclass overrides the old, the new follows it."""

    def forwarding(name: str) -> property:
        return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))

    def follow(subclass: type) -> None:
        for old, new in names.items():
            if old in vars(subclass) and new not in vars(subclass):
                setattr(subclass, new, forwarding(old))

    for old, new in names.items():
        setattr(cls, old, forwarding(new))
    _after_subclassing(cls, follow)


def _on_subclass(base: type, *, hooks: Mapping[str, str] = {}, results: Mapping[str, str] = {}) -> None:
    """Let a subclass override each of `hooks` by its old or its new name, and adapt what `results` return."""

    def connect(cls: type) -> None:
        for old, new in hooks.items():
            method = next(vars(c)[name] for c in cls.__mro__ for name in (old, new) if name in vars(c))
            setattr(cls, new, method)
        if not cls.__module__.startswith("runner."):
            for name, adapter in results.items():
                # An inherited default stays as it is: `is_pretrained` compares it with the base's.
                if inspect.isfunction(method := inspect.getattr_static(cls, name)) and method is not vars(base)[name]:
                    setattr(cls, name, _adapting(method, adapter))
        for old, new in hooks.items():
            setattr(cls, old, inspect.getattr_static(cls, new))

    for name in {*hooks.values(), *results}:
        setattr(base, name, _with_old_arguments(vars(base)[name]))
    connect(base)
    _after_subclassing(base, connect)


def _after_subclassing(base: Any, action: Callable[[type], None]) -> None:
    earlier = vars(base).get("__init_subclass__")

    def __init_subclass__(cls: Any, /, **options: Any) -> None:
        (earlier.__get__(None, cls) if earlier else super(base, cls).__init_subclass__)(**options)
        action(cls)

    base.__init_subclass__ = classmethod(__init_subclass__)


def _adapting(method: Callable[..., Any], adapter: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def adapted(*arguments: Any, **keywords: Any) -> Any:
        from runner._compat import protocols

        return getattr(protocols, adapter)(method(*arguments, **keywords))

    return adapted


def _wrap_functions(module: ModuleType, *names: str) -> None:
    for name in names:
        setattr(module, name, _with_old_arguments(getattr(module, name)))


def _with_old_arguments(function: Callable[..., Any], parameters: tuple[str, ...] = ()) -> Callable[..., Any]:
    """Accept the old keywords, and weight sources that have only `outlines`."""
    names = parameters or inspect.signature(function).parameters
    renamed = {old: new for old, new in _KEYWORDS.items() if new in names}
    takes_sources = "source" in names or "sources" in names

    @functools.wraps(function)
    def accepting(*arguments: Any, **keywords: Any) -> Any:
        if takes_sources:
            from runner._compat.protocols import as_weight_source

            for value in (*arguments, *keywords.values()):
                as_weight_source(value)
        return function(*arguments, **{renamed.get(key, key): value for key, value in keywords.items()})

    return accepting if renamed or takes_sources else function
