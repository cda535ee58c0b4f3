"""The built-in optimisers, schedules and exporters."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from runner.errors import UserError
from runner.manifest.kinds import ExporterSpec, OptimizerSpec, ScheduleSpec
from runner.manifest.spec import BelowOne, Positive, Share

if TYPE_CHECKING:
    import torch

    from runner.data.interfaces import Assets
    from runner.manifest.schema import Manifest
    from runner.storage import Location
    from runner.train.weights.sources import Source


class AdamW(OptimizerSpec):
    elementwise = True

    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = Field(default_factory=lambda: [0.9, 0.999])
    eps: Positive = 1e-8

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from runner.train import adamw

        return adamw.AdamW(groups, {"betas": self.betas, "eps": self.eps})


class AdamW8bit(AdamW):
    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from runner.train import eight_bit, eight_bit_gpu

        first = groups[0]["params"][0]
        on_gpu = (first[1] if isinstance(first, tuple) else first).is_cuda
        kind = eight_bit_gpu.GpuAdamW8bit if on_gpu else eight_bit.AdamW8bit
        return kind(groups, {"betas": self.betas, "eps": self.eps})


class Constant(ScheduleSpec):
    def decay(self, progress: float) -> float:
        return 1.0


class Cosine(ScheduleSpec):
    final_factor: Share = 0.0
    """Of the rate, at the end."""

    def decay(self, progress: float) -> float:
        return self.final_factor + (1 - self.final_factor) * (1 + math.cos(math.pi * progress)) / 2


class Linear(ScheduleSpec):
    final_factor: Share = 0.0
    """Of the rate, at the end."""

    def decay(self, progress: float) -> float:
        return self.final_factor + (1 - self.final_factor) * (1 - progress)


class Safetensors(ExporterSpec):
    """One file, which `init.from` takes too."""

    def write(self, weights: Source, manifest: Manifest, assets: Assets, out: Location) -> None:
        from runner.train.weights.file import write_weights_file

        write_weights_file(weights, manifest, assets, out)


class Foreign(ExporterSpec):
    """A folder for another tool. Its `type` names the layout, which the model writes."""

    def require_fit(self, manifest: Manifest) -> None:
        if self.type not in (known := manifest.model.export_formats):
            formats = ", ".join(("safetensors", *known))
            raise UserError(f'A "{manifest.model.type}" model has no {self.type} form. Choose from: {formats}.')

    def takes_adapters(self, manifest: Manifest) -> bool:
        return self.type not in manifest.model.merged_formats and manifest.model.exports_adapters(manifest)

    def write(self, weights: Source, manifest: Manifest, assets: Assets, out: Location) -> None:
        if out.is_local and os.path.exists(out.uri) and not os.path.isdir(out.uri):
            raise UserError(f"This format is a folder, but {out} is a file.")
        manifest.model.export(self.type, weights, manifest, out)
