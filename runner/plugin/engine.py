"""The interface between the training loop and a parallel strategy."""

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
    """Runs one network under one strategy. Parameters are named as in `named_parameters`.

    An engine only gathers weights, reduces gradients and exposes its local shards. The optimizer is outside it, and
    updates `masters` from `gradients`.
    """

    splits_weights = False
    """Whether the weights are sharded, so that all ranks have to call the network together."""
    shard_group: ProcessGroup | None = None
    """The ranks whose `masters` make up one copy of the network. None if this rank has a whole copy."""

    def __init__(self, network: nn.Module, world: World) -> None:
        self.network, self.world = network, world

    @property
    def in_first_copy(self) -> bool:
        """Whether this rank writes its `masters` to checkpoints. Replicas do not."""
        return self.world.rank < (self.shard_group.size() if self.shard_group else 1)

    def adopt(self, unit: nn.Module, parameters: Collection[nn.Parameter]) -> None:
        """Shard or move these parameters, which are unsharded and on the host. Called for each block, then the root."""
        for parameter in parameters:
            parameter.data = parameter.data.to(self.world.device)

    @abstractmethod
    def start(self) -> None:
        """Finish the setup. Called once, after every `adopt`."""

    @abstractmethod
    def run(self, work: Callable[[], T], *, learning: bool = False, last: bool = False) -> T:
        """Call `work`, which may use the network in any way, and which returns the loss if `learning`.

        After the backward pass of a step's `last` micro-batch, the gradients are averaged over the ranks.
        """

    def release(self) -> None:  # noqa: B027
        """Free the weights that `run` gathered. Called after its backward pass, and when the weights have changed."""

    @abstractmethod
    def weights(self) -> Shards:
        """Return this rank's shard of each parameter."""

    def masters(self) -> Shards:
        """Return the shards that this rank's optimizer updates. Their memory must not move while the engine lives."""
        trained = {name for name, parameter in self.network.named_parameters() if parameter.requires_grad}
        return {name: shard for name, shard in self.weights().items() if name in trained}

    @abstractmethod
    def gradients(self) -> dict[str, Tensor]:
        """Return the gradient of each master that has one. A flat gradient may end in padding."""

    @abstractmethod
    def finish_step(self) -> None:
        """Clear the gradients, and copy the updated masters to the weights."""


class Scope(nn.Module):
    """The root module that a sharding library sees. Its single forward spans all of a phase's calls to the network."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()
