"""The dtypes that a run computes in."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from runner.errors import UserError
from runner.hub.weights import DTYPES
from runner.plugin.config.manifest import Precision


@dataclass(frozen=True)
class PrecisionPolicy:
    """The `[precision]` table with "auto" resolved for a device.

    Trained weights, gradients and optimizer state are float32 whatever the compute dtype.
    """

    compute: str
    fp8: bool
    device: torch.device

    @classmethod
    def choose(cls, spec: Precision, device: torch.device) -> PrecisionPolicy:
        """Resolve "auto" from the device's compute capability, and reject dtypes that the device does not support."""
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        compute = spec.compute
        if compute == "auto":
            compute = "fp32" if capability is None else "bf16" if capability >= (8, 0) else "fp16"
        if compute == "bf16" and capability and capability < (8, 0):
            raise UserError('precision.compute is "bf16", which this GPU does not support. Use "fp16" or "auto".')
        if spec.fp8 is True and capability and capability < (8, 9):
            raise UserError('precision.fp8 needs a GPU of compute capability 8.9 or more. Use false or "auto".')
        fp8 = capability is not None and capability >= (8, 9) if spec.fp8 == "auto" else spec.fp8
        return cls(compute, fp8, device)

    def autocast(self) -> AbstractContextManager[Any]:
        enabled = self.compute != "fp32"
        dtype = DTYPES[self.compute] if enabled else None
        # With the cache on, a weight that was cast under no_grad would be reused by a later pass that needs gradients.
        return torch.autocast(self.device.type, dtype, enabled=enabled, cache_enabled=False)
