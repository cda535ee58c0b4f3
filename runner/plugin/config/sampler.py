"""`[sample]` and `[eval.metrics.NAME]`: generating outputs, and scoring them."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.plugin.config.spec import Component, ConfigErrors, LegacyDefault, NonNegativeInt, PositiveInt

if TYPE_CHECKING:
    import torch

    from runner.hub.assets import Assets
    from runner.plugin.config.manifest import Manifest
    from runner.plugin.sampler import SampleMetric, Sampler


WeightsChoice = Literal["auto", "ema", "live"]


class SamplerSpec(Component):
    """Base class of `[sample]`. The keys that a subclass adds are its inputs, which `runner sample --input` sets."""

    kind: ClassVar[str] = "sampler"
    per_prompt: ClassVar[dict[str, str]] = {}
    """Maps each input that is a list with one entry per prompt to the single input that its entries set."""

    every: PositiveInt | None = None
    """Steps between samples. Samples are always written at the end of training."""
    at_steps: Annotated[list[PositiveInt], LegacyDefault([])] = Field(default_factory=list)
    """Additional steps after which samples are written."""
    prompts: list[str] = Field(default_factory=list)
    """If empty, `count` prompts are taken from the data."""
    count: Annotated[int, Field(ge=1, le=2**20)] = 8
    """How many prompts are taken from the data."""
    seed: NonNegativeInt = 0
    weights: WeightsChoice = "auto"
    """"auto" uses the EMA if the run has one."""

    @abstractmethod
    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        """Build the sampler. `assets` are those that the dataset stored with the weights."""

    def inputs_of(self, prompt_number: int) -> dict[str, Any]:
        """Return the inputs that the `per_prompt` lists set for this prompt."""
        return {one: getattr(self, many)[prompt_number] for many, one in self.per_prompt.items() if getattr(self, many)}

    def check_per_prompt(self, manifest: Manifest) -> ConfigErrors:
        for many, one in self.per_prompt.items():
            if (entries := getattr(self, many)) and getattr(self, one):
                yield many, f"{one} is set too. Give one; --input {one}= clears it."
            elif entries and len(entries) != len(self.prompts):
                yield many, f"has {len(entries)} entries for {len(self.prompts)} prompts. Give one for each."


class MetricSpec(Component):
    """Base class of `[eval.metrics.NAME]`: metrics on outputs that are generated for held-out rows."""

    kind: ClassVar[str] = "metric"

    @abstractmethod
    def names(self, manifest: Manifest) -> tuple[str, ...]:
        """Name the values that it reports. Each is logged as `eval/NAME`, and `checkpoint.best` can use it."""

    @abstractmethod
    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> SampleMetric:
        """Build the metric."""
