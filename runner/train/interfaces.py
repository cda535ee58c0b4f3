"""What the loop asks of a recipe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

from runner.manifest.kinds import MAIN
from runner.train.draws import Draws, Slot

Inputs = TypeVar("Inputs")

EMA = f"{MAIN}.ema"
"""The name of the main network's averaged copy, where there is an `[ema]` table."""

TOKENS = "tokens seen"
"""A count under this name belongs to no term. It is what the main network is given, for the throughput."""

Networks = Mapping[str, nn.Module]


class Prepared(NamedTuple, Generic[Inputs]):
    inputs: Inputs
    """CPU tensors in named tuples, lists and dicts. The loop moves them to the device."""
    counts: dict[str, float]
    """For every term and measure of every phase, how many elements this slot adds to its sum."""


class Term(NamedTuple):
    """The loop divides the sum by the count over the whole step. A count of 0 gives a term of 0."""

    sum: Tensor
    weight: float = 1.0


class Measure(NamedTuple):
    """Like a term, but only logged, and under its own name."""

    sum: Tensor
    summary: Callable[[Tensor], Tensor] | None = None
    """Makes one number of the mean, which may then have axes."""


Terms = Mapping[str, Term | Measure]


class Objective(Protocol[Inputs]):
    phases: Mapping[str, tuple[str, ...]]
    """In order, each phase with the networks that it trains. The first phase's total is logged as `loss`."""

    def prepare(self, batch: Sequence[Any], slot: Slot, draws: Draws) -> Prepared[Inputs]:
        """Collate and draw. This may run in a loader process."""

    def loss(self, phase: str, networks: Networks, inputs: Inputs, carry: dict[str, Tensor]) -> Terms:
        """`carry` passes detached tensors to the slot's later phases.

        Which networks are called, and in which order, must not depend on the data.
        """


def called_in(objective: Objective[Any], phase: str) -> Collection[str] | None:
    """An objective may list in `calls`, by phase, every network that it calls. Others are then not gathered."""
    return getattr(objective, "calls", {}).get(phase)


class Sample(NamedTuple):
    suffix: str
    contents: bytes
    note: str = ""
    """What the sampler chose where the inputs were silent."""


CACHED = "cached"
"""An example's input under this name is no key of the sampler. It goes to the sampler's `given(cached)`, which gives a
sampler that needs no frozen encoder."""


class Sampler(Protocol):
    """It may have `unload()`, which is called after the last `check`, to let go of its encoders.

    It may have `with_inputs(inputs)`, which gives a sampler for other per-prompt inputs that shares those encoders.
    """

    def check(self, prompt: str) -> None:
        """Raise UserError for a prompt that `generate` would refuse. This runs before any training."""

    def generate(self, network: nn.Module, prompt: str, noise_key: tuple[int, ...]) -> Sample:
        """All randomness comes from `draws.normal(shape, noise_key, ...)` or torch's generators, which are seeded."""


class Generated(NamedTuple):
    """A sample, with the held-out row that it was generated for."""

    number: int
    """The same at every evaluation, so a metric may keep what depends on the row alone."""
    prompt: str
    sample: Sample
    row: Mapping[str, Any]
    """The row's cells by role, such as the real audio."""


class Score(NamedTuple):
    ratios: Mapping[str, tuple[float, float]]
    """By name, a numerator and a denominator. A figure is the ratio of their sums over all samples."""
    details: Mapping[str, Any] = {}
    """JSON for the user, such as a transcript. `runner eval --out` writes it beside the sample."""


class SampleMetric(ABC):
    @abstractmethod
    def score(self, batch: Sequence[Generated]) -> Sequence[Score]:
        """One score for each sample. Each rank scores its own samples, without gradient or autocast."""

    def unload(self) -> None:  # noqa: B027
        """Free any networks until the next evaluation. This is also called once before training starts."""
