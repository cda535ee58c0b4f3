"""Helpers for the `check_*` rules and hooks that many models and objectives have in common."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, TypeVar

from runner.plugin.config.model import ModelSpec
from runner.plugin.config.spec import Component, ConfigErrors, Spec, settings

if TYPE_CHECKING:
    import torch

    from runner.plugin.config.manifest import Manifest

M = TypeVar("M", bound=ModelSpec)


def model_of(manifest: Manifest, kind: type[M]) -> M:
    """Return `manifest.model` as this class. Use it after a `wrong_model` rule has passed."""
    assert isinstance(manifest.model, kind)
    return manifest.model


def wrong_model(spec: Component, manifest: Manifest, kind: type[ModelSpec], name: str) -> ConfigErrors:
    """Yield an error if the manifest's model is not of the class that this component needs."""
    if not isinstance(manifest.model, kind):
        yield "type", f'"{spec.type}" is for a {name} model, not a "{manifest.model.type}" one.'


def lora_scale_conflict(scale: float, manifest: Manifest) -> ConfigErrors:
    """Yield an error if a sampler's `lora_scale` is set, but the run has no adapter to scale."""
    if scale != 1 and manifest.lora is None:
        yield "lora_scale", "would do nothing without a [lora] table."


def stage_conflicts(own: Spec, parent: Spec, free: Collection[str]) -> ConfigErrors:
    """Yield an error for each key that differs from the parent stage's, unless its last name is in `free`.

    Some keys, such as a head count or a codec's sample rate, change no tensor's shape and would otherwise load
    silently.
    """
    theirs = {key: value for key, value, _ in settings(parent)}
    for key, value, _ in settings(own):
        if theirs.get(key, value) != value and key[-1] not in free:
            message = f"found {value}, but the weights of init.from were trained with {theirs[key]}."
            yield ".".join(key), f"{message} Make them equal; --set-all reaches every stage."


def heads_conflict(heads: int, processes: int) -> str | None:
    """Implement `ModelSpec.sequence_conflict` for a model whose attention heads are split among the processes."""
    return f"that does not divide model.heads = {heads}." if heads % processes else None


def suits_fp8(module: torch.nn.Module) -> bool:
    """Whether this is a linear layer whose sizes suit FP8 kernels: multiples of 16, and at least 256."""
    import torch

    if not isinstance(module, torch.nn.Linear):
        return False
    return all(size >= 256 and size % 16 == 0 for size in (module.in_features, module.out_features))
