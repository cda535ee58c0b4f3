"""Data parallelism through torch's DistributedDataParallel."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.parallel.engine import NamedTensors
from runner.parallel.world import World


class _PassThrough(nn.Module):
    """Owns a network's parameters and returns what it is given.

    DDP expects one forward for each backward, while an objective may call a network several times, or only parts
    of it. So the objective calls the bare network, and DDP's one forward is this, applied to the finished loss.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.trained = nn.ParameterList(p for p in network.parameters() if p.requires_grad)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DDPEngine:
    def __init__(self, network: nn.Module, world: World) -> None:
        self._network = network
        self._reducer = None
        if world.size > 1:
            # Finding unused parameters also stops DDP from regrouping its buckets after the first step. That would
            # change the order of the sums on three or more ranks, and a resumed run would differ in its last bits.
            self._reducer = DistributedDataParallel(
                _PassThrough(network), find_unused_parameters=True, gradient_as_bucket_view=True
            )

    def slot(self, *, last: bool) -> AbstractContextManager[None]:
        return nullcontext() if last or self._reducer is None else self._reducer.no_sync()

    def before_backward(self, loss: Tensor) -> Tensor:
        return loss if self._reducer is None else self._reducer(loss)

    def gradient_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(list(gradients))

    def state(self) -> NamedTensors:
        return self._network.state_dict()

    def load(self, state: NamedTensors) -> None:
        self._network.load_state_dict(state)
