"""What the picture and video samplers share: frozen encoders that they can let go of, and examples from the cache."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from runner.plugin import Sampler

Encoders = TypeVar("Encoders")
Example = TypeVar("Example")
Checked = TypeVar("Checked")


class EncodingSampler(Sampler, Generic[Encoders, Example, Checked]):
    """`check` encodes each prompt into `_checked`, or takes `_example`. After that only a decoder is needed."""

    _spec: Any

    def __init__(self, build: Callable[[], Encoders]) -> None:
        # Copies share this list, so that all of them let go of the weights.
        self._build, self._shared = build, [build()]
        self._example: Example | None = None
        self._checked: dict[str, Checked] = {}

    @property
    def _encoder(self) -> Encoders:
        return self._shared[0]

    def with_cached(self, cached: Example) -> Self:
        other = copy.copy(self)
        other._example, other._checked = cached, {}
        return other

    def with_inputs(self, inputs: dict[str, Any]) -> Self:
        other = copy.copy(self)
        other._spec, other._checked = self._spec.model_copy(update=inputs), {}
        return other

    def unload(self) -> None:
        self._shared[0] = self._build()
