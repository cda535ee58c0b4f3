"""TODO(docstring)."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.plugin.config.spec import (
    Component,
    ConfigErrors,
    LegacyDefault,
    NonNegativeInt,
    PositiveInt,
)

if TYPE_CHECKING:
    import torch

    from runner.hub.assets import Assets
    from runner.plugin.config.manifest import Manifest
    from runner.plugin.sampler import SampleMetric, Sampler


WeightsChoice = Literal["auto", "ema", "live"]


class SamplerSpec(Component):
    """The keys that a type adds to these are its inputs, which `runner sample --input` sets."""

    kind: ClassVar[str] = "sampler"
    per_prompt: ClassVar[dict[str, str]] = {}
    """Inputs that are lists with one entry for each prompt, each with the single input that its entries set."""

    every: PositiveInt | None = None
    """Steps between samples. They are always written at the end."""
    at_steps: Annotated[list[PositiveInt], LegacyDefault([])] = Field(default_factory=list)
    """Further steps after which samples are written."""
    prompts: list[str] = Field(default_factory=list)
    """Without any, `count` prompts are taken from the data."""
    count: Annotated[int, Field(ge=1, le=2**20)] = 8
    seed: NonNegativeInt = 0
    weights: WeightsChoice = "auto"
    """Auto is the EMA where there is one."""

    @abstractmethod
    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler: ...

    def inputs_of(self, prompt_number: int) -> dict[str, Any]:
        """The inputs that the `per_prompt` lists set for this prompt."""
        return {one: getattr(self, many)[prompt_number] for many, one in self.per_prompt.items() if getattr(self, many)}

    def check_per_prompt(self, manifest: Manifest) -> ConfigErrors:
        for many, one in self.per_prompt.items():
            if (entries := getattr(self, many)) and getattr(self, one):
                yield many, f"{one} is set too. Give one; --input {one}= clears it."
            elif entries and len(entries) != len(self.prompts):
                yield many, f"has {len(entries)} entries for {len(self.prompts)} prompts. Give one for each."


class MetricSpec(Component):
    """A table `[eval.metrics.NAME]`: figures computed on samples that are generated for held-out rows."""

    kind: ClassVar[str] = "metric"

    @abstractmethod
    def names(self, manifest: Manifest) -> tuple[str, ...]:
        """The figures that it reports. Each is logged as `eval/NAME`, and `checkpoint.best` can name it."""

    @abstractmethod
    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> SampleMetric: ...
