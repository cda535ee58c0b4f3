"""Generating outputs from prompts, and scoring them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from runner.plugin.hooks import CheckedOverrides

if TYPE_CHECKING:
    from torch import nn

CACHED = "cached"
"""A key of an example's inputs. Its value is passed to `Sampler.with_cached`, and is no key of `[sample]`."""


class GeneratedOutput(NamedTuple):
    """One generated file."""

    suffix: str
    """The file's extension, such as ".png" or ".txt"."""
    contents: bytes
    note: str = ""
    """What the sampler chose where the inputs left it open. It is stored in index.json."""


class Sampler(CheckedOverrides, ABC):
    """Generates an output for a prompt, during training and for `runner sample`."""

    @abstractmethod
    def generate(self, network: nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        """Generate with the main network, which is in eval mode. Gradients are off and autocast is on.

        Take randomness from `normal(shape, noise_key, name)` or from torch's global generators, which are seeded.
        """

    def check(self, prompt: str) -> None:
        """Raise `UserError` for a prompt that `generate` would refuse. Called for each prompt before training."""

    def unload(self) -> None:
        """Free frozen encoders that only `check` needs. Called after the last `check`."""

    def with_inputs(self, inputs: dict[str, Any]) -> Sampler | None:
        """Return a sampler for other per-prompt inputs that shares this one's encoders. With None, one is built."""
        return None

    def with_cached(self, cached: Any) -> Sampler:
        """Return a sampler that uses an example's `CACHED` features, and so needs no frozen encoder."""
        return self


class EvalSample(NamedTuple):
    """A generated output, with the held-out row that it was generated for."""

    number: int
    """The same at every evaluation, so a metric can cache what depends on the row alone."""
    prompt: str
    sample: GeneratedOutput
    row: Mapping[str, Any]
    """The row's cells by role, such as the real audio."""


class Score(NamedTuple):
    """What a `SampleMetric` finds for one sample."""

    ratios: Mapping[str, tuple[float, float]]
    """A numerator and a denominator for each name. The logged value is the ratio of their sums over all samples."""
    details: Mapping[str, Any] = {}
    """JSON for the user, such as a transcript. `runner eval --out` writes it beside the sample."""


class SampleMetric(CheckedOverrides, ABC):
    """Scores generated outputs, for `[eval.metrics]`."""

    @abstractmethod
    def score(self, batch: Sequence[EvalSample]) -> Sequence[Score]:
        """Return one score for each sample. Each rank scores its own, without gradients or autocast."""

    def unload(self) -> None:
        """Free any networks until the next evaluation. Also called once before training starts."""
