"""The training objective: how a micro-batch is collated, and how its loss is computed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from runner.plugin.hooks import CheckedOverrides

if TYPE_CHECKING:
    from torch import Tensor, nn

    from runner.plugin.draws import Draws, MicroBatch

Inputs = TypeVar("Inputs")

MAIN = "model"
"""The name of the network that `[model]` describes."""

EMA_NETWORK = f"{MAIN}.ema"
"""The name of the main network's EMA copy, which exists if the manifest has an `[ema]` table."""

TOKENS = "tokens seen"
"""A key of `PreparedBatch.counts`: how many tokens the main network is given. It is used for throughput only."""

Networks = Mapping[str, "nn.Module"]
"""All networks of a run, by name."""


class PreparedBatch(NamedTuple, Generic[Inputs]):
    """A collated micro-batch, as `Objective.prepare` returns it."""

    inputs: Inputs
    """CPU tensors in tuples, named tuples, lists and dicts. The loop moves them to the device."""
    counts: dict[str, float]
    """This micro-batch's share of the denominator of every loss term and metric, of all phases."""


class LossTerm(NamedTuple):
    """One term of the loss, summed over the micro-batch.

    The loop divides it by its count over the whole step, on all ranks. A count of 0 gives a term of 0.
    """

    sum: Tensor
    weight: float = 1.0


class Metric(NamedTuple):
    """A value that is averaged like a `LossTerm`, but only logged."""

    sum: Tensor
    summary: Callable[[Tensor], Tensor] | None = None
    """Reduces the mean to a scalar. With it, `sum` may have any shape."""


LossTerms = Mapping[str, LossTerm | Metric]
"""What `Objective.loss` returns, under the names that are logged."""


class Objective(CheckedOverrides, ABC, Generic[Inputs]):
    """Turns samples into a loss. It knows nothing of ranks, files or logging."""

    phases: Mapping[str, tuple[str, ...]] = MappingProxyType({"main": (MAIN,)})
    """The forward and backward passes of a micro-batch, in order, each with the networks that it trains.

    A GAN has two. The total of the first is logged as `loss`.
    """

    @abstractmethod
    def prepare(self, batch: Sequence[Any], micro_batch: MicroBatch, draws: Draws) -> PreparedBatch[Inputs]:
        """Collate the samples on the CPU, and take all random numbers from `draws`. May run in a loader process."""

    @abstractmethod
    def loss(self, phase: str, networks: Networks, inputs: Inputs, carry: dict[str, Tensor]) -> LossTerms:
        """Run the forward pass of one phase. `carry` passes detached tensors to the micro-batch's later phases.

        Which networks are called, and in which order, must not depend on the data: all ranks gather them together.
        """

    def calls(self, phase: str) -> Collection[str] | None:
        """Name every network that this phase calls, so that the others are not gathered. None means all."""
        return None
