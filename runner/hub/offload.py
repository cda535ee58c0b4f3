"""Move a frozen encoder to a device, offloading to host memory the layers that do not fit on the GPU."""

from __future__ import annotations

from typing import Any

import torch

_WEIGHT_MEMORY_FRACTION = 0.7
"""The fraction of the GPU's free memory that the weights may use. The rest is left for activations."""


def place_encoder(model: Any, device: torch.device) -> Any:
    """Move `model` to `device`, and return it.

    If its weights exceed 70% of the GPU's free memory, accelerate keeps the excess in host memory and copies it to the
    GPU layer by layer during each forward pass. A notice is printed in that case.
    """
    if device.type != "cuda":
        return model.to(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    budget = int(_WEIGHT_MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached))
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if size <= budget:
        return model.to(device)

    from accelerate import cpu_offload, dispatch_model, infer_auto_device_map

    print(
        f"{type(model).__name__} takes {size / 2**30:.3g} GiB, and the GPU has room for {budget / 2**30:.3g}. "
        "The rest is offloaded to host memory, which is slower."
    )
    no_split = list(getattr(model, "_no_split_modules", None) or ())
    device_map = infer_auto_device_map(model, {device.index: budget, "cpu": 2**62}, no_split_module_classes=no_split)
    # If the device map holds only "cpu", `dispatch_model` would also run the forward pass on the CPU.
    if set(device_map.values()) == {"cpu"}:
        return cpu_offload(model, device)
    return dispatch_model(model, device_map, main_device=device)
