"""The protocols of release 47e6508, and adapters from objects that follow them to today's base classes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from runner import plugin

if TYPE_CHECKING:
    from torch import Tensor

Inputs = TypeVar("Inputs", covariant=True)


class Objective(Protocol[Inputs]):
    phases: Mapping[str, tuple[str, ...]]

    def prepare(self, batch: Any, slot: Any, draws: Any) -> Any: ...

    def loss(self, phase: str, networks: Any, inputs: Any, carry: Any) -> Any: ...


class Sampler(Protocol):
    def check(self, prompt: str) -> None: ...

    def generate(self, network: Any, prompt: str, noise_key: tuple[int, ...]) -> Any: ...


class Dataset(Protocol):
    assets: dict[str, Any]
    notes: list[str]

    def __getitem__(self, row: int) -> Any: ...

    def examples(self, count: int) -> list[tuple[str, dict[str, Any]]]: ...


class Source(Protocol):
    @property
    def outlines(self) -> Mapping[str, Tensor]: ...

    def fill(self, targets: Any) -> None: ...


def called_in(objective: Any, phase: str) -> Collection[str] | None:
    calls: Any = getattr(objective, "calls", {})
    return calls(phase) if callable(calls) else calls.get(phase)


def as_objective(old: Any) -> Any:
    calls = staticmethod(lambda phase: called_in(old, phase))
    return _proxy(old, plugin.Objective, ("phases", "prepare", "loss"), calls=calls)


def as_sampler(old: Any) -> Any:
    copies = {"with_inputs": "with_inputs", "given": "with_cached", "with_cached": "with_cached"}
    members = {new: _adapting(getattr(old, name)) for name, new in copies.items() if hasattr(old, name)}
    return _proxy(old, plugin.Sampler, ("check", "generate", "unload"), **members)


def as_dataset(old: Any) -> Any:
    return _proxy(old, plugin.Dataset, ("assets", "notes", "__getitem__", "examples", "example", "preview"))


def as_weight_source(old: Any) -> Any:
    """Give an object that has `outlines` today's `meta_tensors` too. Anything else is returned as it is."""
    if hasattr(old, "outlines") and not hasattr(old, "meta_tensors"):
        type(old).meta_tensors = property(lambda self: self.outlines)
    return old


def _adapting(method: Callable[[Any], Any]) -> Any:
    return staticmethod(lambda argument: as_sampler(method(argument)))


def _proxy(old: Any, base: type, names: Collection[str], **members: Any) -> Any:
    """Return an instance of `base` that forwards those `names` that `old` has, and has the defaults for the rest."""
    if isinstance(old, base):
        return old
    members |= {name: property(lambda _, name=name: getattr(old, name)) for name in names if hasattr(old, name)}  # type: ignore[misc]
    return type(base)(type(old).__name__, (base,), members)()
