"""Imports other tools' adapters for a pipeline's denoiser, and exports it for diffusers, ComfyUI and kohya's tools."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from typing import Any

from runner.hub.adapter_reading import PEFT_PREFIX, holds_adapter, layer_shapes, read_adapter
from runner.hub.adapter_writing import (
    DIFFUSERS_FILE,
    FusedWeights,
    comfyui_tensors,
    kohya_dtype,
    kohya_tensors,
    peft_tensors,
    scaled_adapters_in,
    write_tensors,
)
from runner.hub.folders import write_folder
from runner.hub.lora import is_adapter
from runner.hub.serialization import write_streamed
from runner.plugin import Location, Lora, Manifest, RenamedWeights, UserError, WeightSource
from runner.recipes.diffusers.config import DiffusersModel
from runner.recipes.diffusers.original_names import Original, original_of

KOHYA_FILE = "pytorch_lora_weights_kohya.safetensors"
_NOISE_LEVELS = {"transformer": "high", "transformer_2": "low"}
"""Which noise levels each of two experts denoises."""
_EXPERT_KEY = "expert"
"""The header entry that names the component of an exported file, if the pipeline has two experts."""
_LOADING_LOKR = ("Flux2Transformer2DModel", "ZImageTransformer2DModel")
"""The denoisers whose pipelines accept LoKr in `load_lora_weights`."""


def import_adapter(weights: WeightSource, model: DiffusersModel) -> WeightSource | None:
    """Return a file's adapters under the network's names, or None if it holds none."""
    if not holds_adapter(weights):
        return None
    components, network = model.layout().denoisers, model.build_on_meta()
    prefixes = ["unet." if components == ("unet",) else "transformer."]
    if len(components) == 1:
        denoiser, into = network, [""]
    elif any(name.startswith(("transformer_2.", f"{PEFT_PREFIX}transformer")) for name in weights.meta_tensors):
        # The file names the expert of each tensor, as the network does.
        return read_adapter(weights, network)
    else:
        experts = _experts_of(weights, components)
        denoiser, into = network.get_submodule(experts[0]), [f"{name}." for name in experts]
    return read_adapter(weights, denoiser, [original] if (original := original_of(denoiser)) else [], prefixes, into)


def _experts_of(weights: Any, components: tuple[str, ...]) -> list[str]:
    """Return the experts that a file is for: the one that its header or its name gives, or else both."""
    if (named := getattr(weights, "metadata", {}).get(_EXPERT_KEY)) in components:
        return [named]
    name = weights.file.name if hasattr(weights, "file") else ""
    found = [expert for expert in components if re.search(f"{_NOISE_LEVELS[expert]}[-_ ]?noise", name, re.IGNORECASE)]
    return found or list(components)


def export(layout: str, weights: WeightSource, model: DiffusersModel, manifest: Manifest, out: Location) -> None:
    """Write the run's adapters, or else its whole denoisers, in one of the model's `export_formats`."""
    pipeline, network = model.layout(), model.build_on_meta()
    lora = manifest.lora if any(map(is_adapter, weights.meta_tensors)) else None
    for component in pipeline.denoisers:
        expert = component if len(pipeline.denoisers) > 1 else ""
        denoiser, own = network.get_submodule(expert), _of_expert(weights, expert)
        if lora and not any(map(is_adapter, own.meta_tensors)):
            continue
        metadata = {"format": "pt"} | ({_EXPERT_KEY: expert} if expert else {})
        folder = out / expert if expert else out
        if layout == "comfyui":
            file = _expert_file(out, expert) if expert else out
            _write_comfyui(own, denoiser, lora, metadata, file)
            if expert:
                print(f"The {_NOISE_LEVELS[expert]}-noise expert is in {file}", file=sys.stderr)
        elif layout == "kohya":
            write_tensors(_for_kohya(own, denoiser, lora, weights), metadata, folder / KOHYA_FILE)
        elif lora:
            has_loader = hasattr(pipeline.pipeline_class, "load_lora_weights")
            prefix = "" if not has_loader else "unet." if component == "unet" else "transformer."
            write_tensors(_for_diffusers(own, denoiser, lora, prefix), metadata, folder / DIFFUSERS_FILE)
        else:
            write_folder(out / component, pipeline.configs[component], own, {})


def _of_expert(weights: WeightSource, expert: str) -> WeightSource:
    """Select an expert's tensors under their names in it. With "", they all belong to one denoiser."""
    prefix = f"{expert}." if expert else ""
    return RenamedWeights(
        weights, {key.removeprefix(prefix): key for key in weights.meta_tensors if key.startswith(prefix)}
    )


def _expert_file(out: Location, expert: str) -> Location:
    """Return the name of one expert's file, such as "style_high_noise.safetensors" for "style.safetensors"."""
    if getattr(out, "is_stream", False):
        raise UserError("This pipeline has two experts, which need a file each. Give --out a file's name.")
    stem, extension = os.path.splitext(out.uri)
    return dataclasses.replace(out, uri=f"{stem}_{_NOISE_LEVELS[expert]}_noise{extension}")


def _for_diffusers(weights: WeightSource, denoiser: Any, lora: Lora, prefix: str) -> dict[str, Any]:
    if lora.method == "lokr" and type(denoiser).__name__ not in _LOADING_LOKR:
        raise UserError(f"diffusers' pipelines cannot load LoKr into a {type(denoiser).__name__}. Use --format peft.")
    return peft_tensors(scaled_adapters_in(weights, lora.scale), prefix)


def _for_kohya(weights: WeightSource, denoiser: Any, lora: Lora | None, exported: WeightSource) -> dict[str, Any]:
    if not (original := _original(denoiser, "kohya")).has_kohya_form:
        raise UserError(f"A {type(denoiser).__name__} has no kohya form. Use --format comfyui.")
    if lora is None or lora.method != "lora":
        raise UserError(
            "A kohya file holds only a plain LoRA, and this run trained other weights. Use --format comfyui."
        )
    shapes, adapters = layer_shapes(denoiser), scaled_adapters_in(weights, lora.scale)
    return kohya_tensors(adapters, original, lambda layer: shapes[layer][0], "lora_unet_", kohya_dtype(exported))


def _write_comfyui(
    weights: WeightSource, denoiser: Any, lora: Lora | None, metadata: dict[str, str], out: Location
) -> None:
    original = _original(denoiser, "comfyui")
    if lora:
        write_tensors(comfyui_tensors(scaled_adapters_in(weights, lora.scale), original), metadata, out)
    else:
        write_streamed(FusedWeights(weights, original, original.prefix), metadata, out)


def _original(denoiser: Any, layout: str) -> Original:
    if (original := original_of(denoiser)) is None:
        raise UserError(f"A {type(denoiser).__name__} has no {layout} form. Use --format diffusers or peft.")
    return original
