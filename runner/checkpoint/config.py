"""The configs of the built-in exporters, for `runner export --format`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from runner.errors import UserError
from runner.plugin import ExporterSpec

if TYPE_CHECKING:
    from runner.hub.assets import Assets
    from runner.hub.weights import WeightSource
    from runner.plugin import Manifest
    from runner.storage import Location


class Safetensors(ExporterSpec):
    """A single safetensors file, which `init.from` also accepts."""

    def write(self, weights: WeightSource, manifest: Manifest, assets: Assets, out: Location) -> None:
        from runner.checkpoint.export import write_weights_file

        write_weights_file(weights, manifest, assets, out)


class Foreign(ExporterSpec):
    """A folder in the format of another tool. `type` names the format, and the model writes it."""

    def require_fit(self, manifest: Manifest) -> None:
        if self.type not in (known := manifest.model.export_formats):
            formats = ", ".join(("safetensors", *known, *["peft"] * bool(manifest.lora and not manifest.train.only)))
            raise UserError(f'A "{manifest.model.type}" model has no {self.type} form. Choose from: {formats}.')

    def takes_adapters(self, manifest: Manifest) -> bool:
        return self.type not in manifest.model.merged_formats and manifest.model.exports_adapters(manifest)

    def write(self, weights: WeightSource, manifest: Manifest, assets: Assets, out: Location) -> None:
        from runner.hub.folders import require_folder

        require_folder(out)
        manifest.model.export(self.type, weights, manifest, out)


class ComfyUI(Foreign):
    """One file for ComfyUI: the adapters for its LoRA loader, or else the whole network. The model writes it."""

    def takes_adapters(self, manifest: Manifest) -> bool:
        # ComfyUI's versions disagree on which weight's norm DoRA divides by, so a DoRA is merged.
        return super().takes_adapters(manifest) and not (manifest.lora and manifest.lora.method == "dora")

    def write(self, weights: WeightSource, manifest: Manifest, assets: Assets, out: Location) -> None:
        if out.is_local and os.path.isdir(out.uri):
            raise UserError(f"This format is one file, but {out} is a folder. Name a file such as model.safetensors.")
        manifest.model.export(self.type, weights, manifest, out)


class Peft(ExporterSpec):
    """A folder with a run's adapters, as peft's `save_pretrained` writes it."""

    def require_fit(self, manifest: Manifest) -> None:
        if manifest.lora is None or manifest.train.only:
            reason = "has no [lora] table" if manifest.lora is None else "also trained the weights of train.only"
            whole = "transformers" if "transformers" in manifest.model.export_formats else "safetensors"
            raise UserError(f"A peft folder holds only adapters, and this run {reason}. Use --format {whole}.")

    def takes_adapters(self, manifest: Manifest) -> bool:
        return True

    def write(self, weights: WeightSource, manifest: Manifest, assets: Assets, out: Location) -> None:
        from runner.checkpoint.export import write_peft_folder
        from runner.hub.folders import require_folder

        self.require_fit(manifest)
        require_folder(out)
        assert manifest.lora is not None
        write_peft_folder(weights, manifest.lora, out, manifest.model.complete_peft_folder(manifest, assets, out))
