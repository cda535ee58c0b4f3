"""The DeepSpeed ZeRO strategy. It partitions the master weights and, depending on the stage, gradients and weights.

runner's optimizer updates DeepSpeed's partitions in place, and DeepSpeed is given a no-op optimizer. So gradient
clipping, loss scaling, skipped steps and the optimizer state work as under any other strategy.
"""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.distributed.shards import Shard, Shards
from runner.distributed.world import World, share_timeout
from runner.parallel.config import DeepSpeed
from runner.plugin import Engine
from runner.plugin.engine import Scope, T

_MIN_BUCKET_SIZE = 1 << 20


@cache
def _deepspeed(device_type: str) -> Any:
    """Import and initialize DeepSpeed once, and return the module."""
    os.environ["DS_ACCELERATOR"] = device_type
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On a CPU, DeepSpeed would spend minutes compiling a shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend())
    return deepspeed


class _NoOpOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        pass


class ZeroEngine(Engine):
    """ZeRO stages 1 and 2. All trainable parameters are in one flat buffer, and each rank updates one shard of it."""

    def __init__(self, network: nn.Module, world: World, spec: DeepSpeed) -> None:
        super().__init__(network, world)
        self._deepspeed, self._spec = _deepspeed(world.device.type), spec
        self.shard_group = dist.group.WORLD
        self._bucket_size = _MIN_BUCKET_SIZE
        self._trained: dict[str, Any] = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._used: set[Tensor] = set()

    def adopt(self, unit: nn.Module, parameters: Collection[nn.Parameter]) -> None:
        if unit is not self.network:
            # Size the buckets for the largest block. DeepSpeed's defaults take 2 GB each, whatever the model.
            self._bucket_size = max(self._bucket_size, sum(parameter.numel() for parameter in parameters))
        super().adopt(unit, parameters)

    def start(self) -> None:
        for parameter in self._trained.values():
            # DeepSpeed gives an unused parameter a zero gradient, so weight decay would still apply. Track real use.
            parameter.register_post_accumulate_grad_hook(self._used.add)
        no_op = _NoOpOptimizer([*self._trained.values()], {"lr": 0.0}) if self._trained else None
        self._engine = self._deepspeed.initialize(model=Scope(self.network), optimizer=no_op, config=self._config())[0]
        share_timeout(self._deepspeed.utils.groups._get_data_parallel_group(), self._spec)

    def run(self, work: Callable[[], T], *, learning: bool = False, last: bool = False) -> T:
        if not learning:
            return self._engine.module(work)
        self._engine.set_gradient_accumulation_boundary(last)
        return self._engine(work)

    def weights(self) -> Shards:
        return {name: Shard.whole(parameter) for name, parameter in self.network.named_parameters()}

    def masters(self) -> Shards:
        return {
            name: Shard.of(p._hp_mapping.hp_fragment, p.shape, p._hp_mapping.lp_fragment_address.start)
            for name, p in self._trained.items()
            if p._hp_mapping
        }

    def gradients(self) -> dict[str, Tensor]:
        # Offloaded gradients may still be copying to the CPU. DeepSpeed waits for them only in its own step.
        self._engine.optimizer._wait_for_offload_copies()
        return {
            name: p._hp_mapping.get_lp_grad_fragment(p._index_in_param_group)
            for name, p in self._trained.items()
            if p._hp_mapping and p in self._used
        }

    def finish_step(self) -> None:
        self._engine.step()
        self._used.clear()

    def _config(self) -> dict[str, Any]:
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,
            # This timer would synchronize the device in every micro-batch.
            "timers": {"throughput": {"enabled": False}},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {
                "stage": self._spec.zero_stage,
                "reduce_bucket_size": self._bucket_size,
                **({"offload_optimizer": self._offload_config} if self._spec.offload and self._trained else {}),
                **self._stage_config(),
            },
        }

    def _stage_config(self) -> dict[str, Any]:
        # DeepSpeed's own gradient norm forces a host sync, but offloading requires it.
        return {"compute_grad_norm": self._spec.offload}

    @property
    def _offload_config(self) -> dict[str, Any]:
        return {"device": "cpu", "pin_memory": self.world.device.type == "cuda"}


class Zero3Engine(ZeroEngine):
    """ZeRO stage 3. Each parameter is flattened, padded and split evenly, and gathered for the layer that uses it."""

    splits_weights = True

    def adopt(self, unit: nn.Module, parameters: Collection[nn.Parameter]) -> None:
        super().adopt(unit, parameters)
        holder = nn.ParameterList(parameters)
        self._deepspeed.zero.Init(module=holder, config_dict_or_path=self._config(), dtype=torch.float32)

    def start(self) -> None:
        super().start()
        # Fetch these views once: they stay valid, and each request forces a host sync.
        zero = self._engine.optimizer
        self._gradient_views = {n: zero._get_fp32_grad_state_partition(p, True)[0] for n, p in self._trained.items()}

    def release(self) -> None:
        zero = self._engine.optimizer
        (zero.parameter_offload if self._trained else zero).partition_all_parameters()

    def weights(self) -> Shards:
        parameters: Any = self.network.named_parameters()
        return {name: self._shard(parameter.ds_tensor, parameter) for name, parameter in parameters}

    # The public getters copy offloaded partitions to the device, and return nothing while a phase freezes the network.
    def masters(self) -> Shards:
        zero = self._engine.optimizer
        return {n: self._shard(zero._get_fp32_opt_state_partition(p, True)[0], p) for n, p in self._trained.items()}

    def gradients(self) -> dict[str, Tensor]:
        if (stream := self._engine.optimizer.reduce_and_partition_stream) is not None:
            if self._spec.offload:
                stream.synchronize()
            else:
                torch.cuda.current_stream().wait_stream(stream)
        return {name: self._gradient_views[name] for name, p in self._trained.items() if p in self._used}

    def _shard(self, local: Tensor, parameter: Any) -> Shard:
        return Shard.of(local, parameter.ds_shape, self.world.rank * math.ceil(parameter.ds_numel / self.world.size))

    def _stage_config(self) -> dict[str, Any]:
        return {
            # With the defaults, a model of up to a billion parameters would simply stay gathered.
            "stage3_max_reuse_distance": 0,
            "stage3_max_live_parameters": 2 * self._bucket_size,
            "stage3_prefetch_bucket_size": self._bucket_size,
            "sub_group_size": 8 * self._bucket_size,
            **({"offload_param": self._offload_config} if self._spec.offload else {}),
        }
