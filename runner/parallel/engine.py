"""What the loop asks of a parallel strategy."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

NamedTensors = dict[str, Tensor]


class Engine(Protocol):
    """One network under one strategy. After a step's last backward its gradients are the mean over the ranks."""

    def slot(self, *, last: bool) -> AbstractContextManager[None]:
        """Surrounds a forward and backward that train this network. Only the step's last one communicates."""

    def before_backward(self, loss: Tensor) -> Tensor:
        """The loss to differentiate. Engines are chained, since one phase may train several networks."""

    def gradient_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """The norm over the whole network, equal on all ranks."""

    def state(self) -> NamedTensors:
        """Parameters and buffers, under their single-device names."""

    def load(self, state: NamedTensors) -> None: ...
