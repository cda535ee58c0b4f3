"""What the loop asks of a parallel strategy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from runner.distributed.shards import Shards
from runner.distributed.world import World

T = TypeVar("T")


class Engine(ABC):
    """One network under one strategy. Parameters go by their names in `named_parameters`.

    An engine moves weights and gradients. The optimiser is not its business: that steps `masters` by `gradients`.
    """

    splits_weights = False
    """Whether calling the network takes all ranks, making the same calls."""
    shard_group: ProcessGroup | None = None
    """The ranks whose `masters` make up one copy of the network. None if this rank's do."""

    def __init__(self, network: nn.Module, world: World) -> None:
        self.network, self.world = network, world

    @property
    def in_first_copy(self) -> bool:
        """Whether this rank's `masters` are among those that a checkpoint takes."""
        return self.world.rank < (self.shard_group.size() if self.shard_group else 1)

    def adopt(self, unit: nn.Module, parameters: Collection[nn.Parameter]) -> None:
        """Take over these parameters, which are whole and on the host. Each block comes in turn, then the network."""
        for parameter in parameters:
            parameter.data = parameter.data.to(self.world.device)

    @abstractmethod
    def start(self) -> None:
        """Called once, when all is adopted."""

    @abstractmethod
    def run(self, work: Callable[[], T], *, learning: bool = False, last: bool = False) -> T:
        """Call `work`, which may use the network in any way. If a backward is to follow, it returns the loss.

        After a step's `last` backward the gradients are the mean over the ranks.
        """

    def release(self) -> None:  # noqa: B027
        """Let go of what `run` gathered, once its backward is over or the weights have changed."""

    @abstractmethod
    def weights(self) -> Shards:
        """What this rank keeps of each parameter to compute with."""

    def masters(self) -> Shards:
        """What this rank's optimiser steps. The memory stays the same for the engine's life."""
        trained = {name for name, parameter in self.network.named_parameters() if parameter.requires_grad}
        return {name: shard for name, shard in self.weights().items() if name in trained}

    @abstractmethod
    def gradients(self) -> dict[str, Tensor]:
        """For the masters that got one. A flat one may end in padding."""

    @abstractmethod
    def finish_step(self) -> None:
        """Drop the gradients, and bring the masters' new values to the weights."""


class Scope(nn.Module):
    """The root module that a sharding library sees. Its one forward spans all of a phase's calls to the network."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()
