"""Compute the values of the simulated GPU's operations on the CPU.

Each operation runs twice. First torch's CUDA code checks the arguments and allocates the outputs, while the stub's
kernel does nothing. Then the CPU kernel computes the values into the same memory.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.simulated_gpu import cpu_kernels, cudnn, nccl, runtime
from benchmarks.simulated_gpu.aliases import leaves, on_host

_COMPUTE_NOTHING = {
    *("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "resize_", "resize_storage_bytes_"),
    *("set_", "_unsafe_view", "_reshape_alias", "record_stream", "is_pinned", "_pin_memory", "is_same_size"),
    *("_has_compatible_shallow_copy_type", "wait_tensor", "_wrap_tensor_autograd"),
}
_READ_VALUES = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_READ_VALUES |= {"isin", "_unique2", "unique_consecutive", "unique_dim"}
"""Operators whose CUDA code reads a kernel's result on the host. The stub's kernels produce none, so it is skipped."""
_NOT_STUBBED = {"_fft_c2c", "_fft_r2c", "_fft_c2r", "cudnn_batch_norm", "_cudnn_rnn", "prod"}
_OTHER_LIBRARIES = ("bitsandbytes", "_c10d_functional")


class Numerics(TorchDispatchMode):
    """The dispatch mode that intercepts operations on CUDA tensors and computes their values.

    Like any dispatch mode, it applies to the thread that enters it and to the backward passes that this thread starts.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()
        """How often each operator ran on the device."""

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        # DTensor infers its shapes on fake tensors.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return operator(*arguments, **keywords)
        # Let tensor subclasses (DTensor, torchao's) dispatch first. Their inner operations then arrive here.
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        # `contiguous` and `to` are marked as views, though they may copy.
        if operator.is_view and not _is_composite(operator):
            return operator(*arguments, **keywords)
        if operator.namespace == "c10d":
            return nccl.collective(operator, arguments, keywords)
        name, inputs = operator.overloadpacket.__name__, leaves((*arguments, *keywords.values()))
        device = _cuda_device(inputs)
        if device is None or name in _COMPUTE_NOTHING or torch.Tag.inplace_view in operator.tags:
            return operator(*arguments, **keywords)
        if _is_composite(operator) and name not in cpu_kernels.REPLACED:
            with self:
                return operator.decompose(*arguments, **keywords)
        self.operators[name] += 1
        if synchronizes := _reads_values(name, arguments, keywords):
            runtime.record_wait()
        if synchronizes or name in _NOT_STUBBED or operator.namespace in _OTHER_LIBRARIES:
            return _run_on_cpu_only(operator, arguments, keywords, device)
        return _check_then_compute(operator, arguments, keywords, device)


def start() -> Numerics:
    """Enable the simulation for the rest of this thread's life, and return its dispatch mode."""
    cudnn.replace_operators()
    nccl.replace_backend()
    _print_from_host()
    return Numerics().__enter__()


def _print_from_host() -> None:
    """Make CUDA tensors print through their CPU alias.

    Printing disables dispatch modes, so torch would otherwise size an allocation by a value that was never computed.
    """
    original_str = torch._tensor_str._str

    def text(tensor: Tensor, **options: Any) -> str:
        return (
            f"{original_str(on_host(tensor), **options)} on {tensor.device}"
            if tensor.is_cuda
            else original_str(tensor, **options)
        )

    vars(torch._tensor_str)["_str"] = text


def _cuda_device(inputs: list[Any]) -> torch.device | None:
    for value in inputs:
        if isinstance(value, Tensor) and value.is_cuda:
            return value.device
        if isinstance(value, torch.device) and value.type == "cuda":
            return value
    return None


@cache
def _is_composite(operator: Any) -> bool:
    has: Any = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace != "prim" and has("CompositeImplicitAutograd") and not has("CUDA")


def _reads_values(name: str, arguments: Any, keywords: dict[str, Any]) -> bool:
    """Return whether the operation needs a tensor's values on the host, which on a real GPU synchronizes."""
    if name.startswith(("index", "_index_put")) and isinstance(indices := arguments[1], list | tuple):
        return any(index is not None and index.dtype == torch.bool for index in indices)
    return name in _READ_VALUES or (name == "repeat_interleave" and keywords.get("output_size") is None)


def _run_on_cpu_only(operator: Any, arguments: Any, keywords: dict[str, Any], device: torch.device) -> Any:
    """Run an operator without its CUDA code, and copy the results to the device."""
    # Indexing accepts a CPU mask for a CUDA tensor.
    if "index" not in operator.name() and not all(x.is_cuda for x in leaves(arguments) if isinstance(x, Tensor)):
        raise RuntimeError(f"Expected all tensors to be on the same device in {operator}")
    result = operator(*on_host(arguments), **{key: on_host(value) for key, value in keywords.items()})
    if operator.namespace == "_c10d_functional":
        result = torch.ops._c10d_functional.wait_tensor(result)
    if operator._schema.is_mutable:
        return arguments[0] if operator._schema.returns else None

    def on_device(values: Tensor) -> Tensor:
        on_host(target := torch.empty_like(values, device=device)).copy_(values)
        return target

    return tree_map_only(Tensor, on_device, result)


def _check_then_compute(operator: Any, arguments: Any, keywords: dict[str, Any], device: torch.device) -> Any:
    """Run an operator's CUDA code for its checks and allocations, then fill the outputs from the CPU kernel."""
    is_random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in operator.name()
    with _seeded_like(keywords.get("generator"), device) if is_random else contextlib.nullcontext():
        runtime.stub().simulated_set_checking(True)
        try:
            results = operator(*arguments, **keywords)
        finally:
            runtime.stub().simulated_set_checking(False)
        if any(isinstance(x, Tensor) and x.is_meta for x in leaves(results)):
            return results
        values = cpu_kernels.compute(operator, on_host(arguments), {k: on_host(v) for k, v in keywords.items()})
    if not operator._schema.is_mutable:
        for target, value in zip(leaves(results), leaves(values), strict=False):
            if isinstance(target, Tensor) and value is not None and target.numel():
                on_host(target).copy_(value.reshape(target.shape))
    return results


@contextlib.contextmanager
def _seeded_like(generator: Any, device: torch.device) -> Iterator[None]:
    """Seed the CPU generator from the CUDA generator's state, which torch's CUDA code then advances as usual."""
    generator = generator or torch.cuda.default_generators[device.index or 0]
    state = (generator.initial_seed(), generator.get_offset()) if generator.device.type == "cuda" else ()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(hash(state) % 2**32)
        yield
