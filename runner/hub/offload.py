"""Places a frozen encoder on a device. What does not fit stays in host memory, and visits the GPU layer by layer."""

from __future__ import annotations

from typing import Any

import torch

_SHARE_FOR_WEIGHTS = 0.7
"""Of the GPU's free memory. The rest is for activations."""


def place_encoder(model: Any, device: torch.device) -> Any:
    if device.type != "cuda":
        return model.to(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    room = int(_SHARE_FOR_WEIGHTS * (torch.cuda.mem_get_info(device)[0] + cached))
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if size <= room:
        return model.to(device)

    from accelerate import cpu_offload, dispatch_model, infer_auto_device_map

    print(
        f"{type(model).__name__} takes {size / 2**30:.3g} GiB, and the GPU has room for {room / 2**30:.3g}. "
        "The rest is offloaded to host memory, which is slower."
    )
    whole = list(getattr(model, "_no_split_modules", None) or ())
    places = infer_auto_device_map(model, {device.index: room, "cpu": 2**62}, no_split_module_classes=whole)
    # Given one device, `dispatch_model` would move the model there and compute on the CPU.
    if set(places.values()) == {"cpu"}:
        return cpu_offload(model, device)
    return dispatch_model(model, places, main_device=device)
