"""The DDP strategy: every rank holds the whole network, and DistributedDataParallel averages the gradients."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.distributed.shards import Shard, Shards
from runner.plugin import Engine
from runner.plugin.engine import T


class _PassThrough(nn.Module):
    """An identity module that owns the trainable parameters.

    DDP expects one forward for each backward, while an objective may call a network several times, or only parts
    of it. So the objective calls the unwrapped network, and DDP wraps this module, which is applied to the final loss.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DDPEngine(Engine):
    """Runs a replicated network. With one rank, or with nothing to train, it does not create a DDP wrapper."""

    def start(self) -> None:
        self._trained = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        self._ddp = None
        if self.world.size > 1 and self._trained:
            # find_unused_parameters also stops DDP from rebuilding its buckets after the first step. That would change
            # the summation order on three or more ranks, and a resumed run would differ in its last bits.
            self._ddp = DistributedDataParallel(
                _PassThrough([*self._trained.values()]),
                init_sync=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )
            # DDP times its first ten steps and every hundredth, and reading those timers forces a host sync.
            # The real logger is kept alive, since the C++ reducer holds only a weak reference to it.
            self._logger = self._ddp.logger
            self._ddp.logger = SimpleNamespace(set_runtime_stats_and_log=lambda: None)

    def run(self, work: Callable[[], T], *, learning: bool = False, last: bool = False) -> T:
        if self._ddp is None or not learning:
            return work()
        loss = work()
        with nullcontext() if last else self._ddp.no_sync():
            return self._ddp(loss)

    def weights(self) -> Shards:
        return {name: Shard.whole(parameter) for name, parameter in self.network.named_parameters()}

    def gradients(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self._trained.items() if parameter.grad is not None}

    def finish_step(self) -> None:
        for parameter in self._trained.values():
            parameter.grad = None
