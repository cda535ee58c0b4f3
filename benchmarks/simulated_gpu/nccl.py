"""Run NCCL's collectives over gloo. As with real NCCL, passing a CPU tensor is an error."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from benchmarks.simulated_gpu.aliases import leaves, on_host

_GLOO_GROUPS: set[str] = set()
"""The names of the groups that were really requested with the gloo backend, and so accept CPU tensors."""


def replace_backend() -> None:
    """Patch torch.distributed so that every process group uses gloo, while NCCL groups still report "nccl"."""
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init_over_gloo(backend: str, device_id: torch.device | None = None, **options: Any) -> None:
        init_process_group("gloo", **options)
        if backend == "gloo":
            _GLOO_GROUPS.add(dist.distributed_c10d._get_default_group().group_name)

    def new_group_over_gloo(*arguments: Any, backend: str | None = None, **options: Any) -> Any:
        options["backend"] = "gloo"
        group: Any = new_group(*arguments, **options)
        if backend == "gloo":
            _GLOO_GROUPS.add(group.group_name)
        return group

    def get_backend(group: dist.ProcessGroup | None = None) -> str:
        # If DeepSpeed saw the gloo backend, it would copy every tensor to the host.
        return "gloo" if (group or dist.distributed_c10d._get_default_group()).group_name in _GLOO_GROUPS else "nccl"

    vars(dist).update(init_process_group=init_over_gloo, new_group=new_group_over_gloo, get_backend=get_backend)


def collective(operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Run a c10d operator over gloo, wait for it to finish, and return its result with a completed work handle."""
    given = leaves(arguments)
    group = dist.ProcessGroup.unbox(next(x for x in given if isinstance(x, torch.ScriptObject)))
    on_device = all(x.is_cuda for x in given if isinstance(x, torch.Tensor))
    if not (on_device or group.group_name in _GLOO_GROUPS or "barrier" in operator.name()):
        raise RuntimeError(f"No backend type associated with device type cpu: NCCL got a host tensor in {operator}")
    result = operator(*on_host(arguments), **keywords)
    if (work := result[-1] if isinstance(result, tuple) else result) is not None:
        c10d: Any = torch._C._distributed_c10d
        c10d.Work.unbox(work).wait()
        # DDP reads the result from the work handle, so the handle must hold the CUDA tensors, not their CPU aliases.
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(arguments[0] if isinstance(arguments[0], list) else [arguments[0]])
        work = c10d._create_work_from_future(done).boxed()
    return (*arguments[: len(result) - 1], work) if isinstance(result, tuple) else work
