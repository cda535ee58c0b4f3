"""Builds a pipeline's denoisers as the main network, and finds their published weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from runner.diffusion.family import Family
from runner.diffusion.pipeline import INDEX, PipelineLayout
from runner.plugin import ChainedWeights, PinnedRevisions, RenamedWeights, UserError, WeightSource, read_pretrained
from runner.recipes.diffusers.config import DiffusersModel

_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


class Experts(nn.Module):
    """Denoisers that share the noise levels between them, as children under their names in the pipeline."""


def build_network(family: Family) -> nn.Module:
    """Construct the denoiser itself, or an `Experts` if there are two."""
    layout = family.layout
    built = {name: _build_denoiser(layout, name) for name in layout.denoisers}
    if len(built) == 1:
        return built[layout.denoisers[0]]
    experts = Experts()
    for name, denoiser in built.items():
        experts.add_module(name, denoiser)
    return experts


def denoisers_of(network: nn.Module, layout: PipelineLayout) -> dict[str, nn.Module]:
    """Return the network's denoisers by their names in the pipeline."""
    return dict(network.named_children()) if isinstance(network, Experts) else {layout.denoisers[0]: network}


def _build_denoiser(layout: PipelineLayout, name: str) -> nn.Module:
    # Rotary tables are plain attributes, which nothing would compute again if they were built on the meta device.
    with torch.device("cpu"):
        denoiser = layout.component_class(name).from_config(layout.configs[name])
    float32_names = set(denoiser._keep_in_fp32_modules or ())
    for path, module in denoiser.named_modules():
        # A persistent buffer would be in every checkpoint, and SD 3.5's position table has 360 MB.
        for key, buffer in list(module.named_buffers(recurse=False)):
            if key not in module._non_persistent_buffers_set:
                delattr(module, key)
                module.register_parameter(key, nn.Parameter(buffer, requires_grad=False))
        if path.rpartition(".")[2] in float32_names and any(isinstance(part, nn.Linear) for part in module.modules()):
            module.forward = partial(_in_float32, module.forward)
    return denoiser


def _in_float32(forward: Callable[..., Any], x: Tensor, *rest: Any) -> Any:
    with torch.autocast(x.device.type, enabled=False):
        return forward(*tree_map_only(Tensor, Tensor.float, (x, *rest)))


def repeated_blocks(network: nn.Module, family: Family) -> list[nn.Module]:
    """Return the outermost modules whose class is one of the family's blocks."""
    kind = family.layout.component_class(family.layout.denoisers[0])
    names = family.block_classes or kind._repeated_blocks or kind._no_split_modules or ()

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            yield from [child] if type(child).__name__ in names else search(child)

    return list(search(network))


def pretrained_weights(model: DiffusersModel, revisions: PinnedRevisions) -> WeightSource:
    """Return every denoiser's weights, under their names in the network."""
    layout = model.layout()
    revisions.file(model.pretrained, model.revision, INDEX)
    sources = []
    for name, file in zip(layout.denoisers, (model.single_file, model.single_file_2), strict=False):
        weights = _from_single_file(file, name, model, revisions) if file else _from_folder(name, model, revisions)
        prefix = f"{name}." if len(layout.denoisers) > 1 else ""
        sources.append(RenamedWeights(weights, {prefix + key: key for key in weights.meta_tensors}))
    return ChainedWeights(*sources)


def _from_folder(component: str, model: DiffusersModel, revisions: PinnedRevisions) -> WeightSource:
    """Read a denoiser's files with the renames and omissions that `from_pretrained` applies."""
    layout = model.layout()
    weights = read_pretrained(revisions.folder(model.pretrained, model.revision, layout.subfolder(component)))
    ignored = layout.component_class(component)._keys_to_ignore_on_load_unexpected or ()
    names = {}
    for stored in weights.meta_tensors:
        parts = stored.split(".")
        if "attentions" in parts:
            parts[-2] = _OLD_ATTENTION_NAMES.get(parts[-2], parts[-2])
        if not any(re.search(pattern, stored) for pattern in ignored):
            names[".".join(parts)] = stored
    return RenamedWeights(weights, names)


def _from_single_file(file: str, component: str, model: DiffusersModel, revisions: PinnedRevisions) -> WeightSource:
    from runner.recipes.diffusers.single_file import read_single_file

    if file.startswith("hf://"):
        owner, repository, name = file.removeprefix("hf://").split("/", 2)
        path, _ = revisions.file(f"{owner}/{repository}", None, name)
    elif Path(file).is_file():
        path, _ = revisions.file(file, None, "")
    else:
        key = "single_file" if file == model.single_file else "single_file_2"
        raise UserError(f"model.{key}: {file} {'is a folder' if Path(file).exists() else 'does not exist'}.")
    return read_single_file(path, component, model)
