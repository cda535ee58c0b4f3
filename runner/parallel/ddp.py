"""Every rank holds the whole network, and torch's DistributedDataParallel averages the gradients."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.distributed.shards import Shard, Shards
from runner.plugin import Engine
from runner.plugin.engine import T


class _PassThrough(nn.Module):
    """Owns the trained parameters and returns what it is given.

    DDP expects one forward for each backward, while an objective may call a network several times, or only parts
    of it. So the objective calls the bare network, and DDP's one forward is this, applied to the finished loss.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DDPEngine(Engine):
    def start(self) -> None:
        self._trained = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        self._reducer = None
        if self.world.size > 1 and self._trained:
            # Finding unused parameters also stops DDP from regrouping its buckets after the first step. That would
            # change the order of the sums on three or more ranks, and a resumed run would differ in its last bits.
            self._reducer = DistributedDataParallel(
                _PassThrough([*self._trained.values()]),
                init_sync=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )
            # DDP times its first ten steps and every hundredth, and makes the host wait to read those timers.
            # The real logger is kept alive, since the C++ reducer holds only a weak reference to it.
            self._logger = self._reducer.logger
            self._reducer.logger = SimpleNamespace(set_runtime_stats_and_log=lambda: None)

    def run(self, work: Callable[[], T], *, learning: bool = False, last: bool = False) -> T:
        if self._reducer is None or not learning:
            return work()
        loss = work()
        with nullcontext() if last else self._reducer.no_sync():
            return self._reducer(loss)

    def weights(self) -> Shards:
        return {name: Shard.whole(parameter) for name, parameter in self.network.named_parameters()}

    def gradients(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self._trained.items() if parameter.grad is not None}

    def finish_step(self) -> None:
        for parameter in self._trained.values():
            parameter.grad = None
