"""Chooses this process's device."""

from __future__ import annotations

import os
import warnings

import torch

from runner.errors import UserError

_MIN_DRIVERS = {"12": 525, "13": 580}
"""The oldest Linux driver that supports each major version of CUDA."""


def choose_device(wanted: str, local_rank: int = 0, local_size: int = 1) -> torch.device:
    """Return the device for `parallel.device = wanted`. A GPU also becomes the current CUDA device."""
    gpus = 0 if wanted == "cpu" else usable_gpus()
    if not gpus:
        if wanted == "cuda":
            raise UserError('parallel.device is "cuda", but torch finds no GPU here. Check the driver, or use "cpu".')
        return torch.device("cpu")
    if local_size > gpus:
        raise UserError(
            f"parallel.processes_per_node is {local_size}, but this machine has {gpus} GPUs. "
            'Lower it, or set parallel.device = "cpu".'
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def usable_gpus() -> int:
    """Return how many GPUs torch can use. Raise if the machine has unusable ones, since a CPU run would waste them."""
    if not torch.version.cuda or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return torch.cuda.device_count()
        try:
            torch.cuda.init()
            return torch.cuda.device_count()
        except RuntimeError as error:
            reason = str(error).strip().partition(". ")[0]
        # This count comes from NVML, which works with any driver.
        if "too old" not in reason and not torch.cuda.device_count():
            return 0
    oldest = _MIN_DRIVERS.get(torch.version.cuda.partition(".")[0])
    raise UserError(
        f"This machine has a GPU that torch cannot use: {reason}. This torch is built for CUDA {torch.version.cuda}"
        f"{f', which needs driver {oldest} or later' if oldest else ''}. Update the driver, or install a torch for "
        'the CUDA version that nvidia-smi shows. To use the CPU, set CUDA_VISIBLE_DEVICES="".'
    )
