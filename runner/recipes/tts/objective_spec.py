"""`[objective]` with type = "tts_flow"."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from runner.manifest.kinds import Initializer, ObjectiveSpec
from runner.manifest.rules import model_of, wrong_model
from runner.manifest.spec import (
    BelowOne,
    Conflicts,
    Count,
    Depth,
    Formerly,
    NonNegative,
    Positive,
    Share,
    Spec,
    Structural,
    Trajectory,
)
from runner.recipes.tts.model_spec import TTSModel

if TYPE_CHECKING:
    import torch

    from runner.manifest.schema import Manifest
    from runner.train.interfaces import Objective

CRITIC = "critic"


def tts_model(manifest: Manifest) -> TTSModel:
    return model_of(manifest, TTSModel)


class CriticSpec(Spec):
    width: Count = 512
    layers: Depth = 3
    heads: Count = 8
    kernel: Count = 15
    dropout: Trajectory[BelowOne] = 0.2

    def check_width(self, manifest: Manifest) -> Conflicts:
        if self.width % 8 or self.width % self.heads:
            yield "width", f"found {self.width}; expected a multiple of 8 and of the {self.heads} heads."

    def check_kernel(self, manifest: Manifest) -> Conflicts:
        if self.kernel % 4 != 3:
            yield "kernel", f"found {self.kernel}; it and its half must both be odd, as with 3, 7, 11, 15 or 31."


class Adversarial(Spec):
    weight: NonNegative = 1.0
    estimate: Literal["posterior", "noise_plus_velocity"] = "posterior"
    features: Literal["frozen", "live"] = "frozen"
    critic: Structural[CriticSpec] = Field(default_factory=CriticSpec)

    def check_ema(self, manifest: Manifest) -> Conflicts:
        if self.features == "frozen" and manifest.ema is None:
            yield (
                "features",
                '"frozen" features come from the EMA, but there is no [ema] table. Add one, or use "live".',
            )


class FlowObjective(ObjectiveSpec):
    span_min: Share = 0.7
    span_max: Share = 1.0
    whole_row: Share = 0.0
    """The probability that the span covers the whole row, as it does when sampling without an audio prompt."""
    shift: Annotated[Positive, Formerly(1.0)] = 1.0
    """Above 1, more timesteps are drawn near the noise, where the order and timing of the words are decided."""
    drop_both: Share = 0.1
    drop_text: Share = 0.1
    drop_speaker: Share = 0.0
    speaker_weight: NonNegative | None = None
    """Of the speaker head's loss: 0.1 unless given."""
    adversarial: Adversarial | None = None

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.tts.objective import SpanInfilling

        return SpanInfilling(self, tts_model(manifest).text.pad_id)

    def further_networks(self) -> tuple[str, ...]:
        return (CRITIC,) if self.adversarial else ()

    def build_network(self, name: str, manifest: Manifest) -> torch.nn.Module:
        from runner.recipes.tts.critic import Critic

        assert self.adversarial
        model = tts_model(manifest)
        return Critic(model.blocks * model.width, self.adversarial.critic)

    def repeated_blocks(self, name: str, network: torch.nn.Module) -> list[torch.nn.Module]:
        return [*network.get_submodule("halvings").children(), *network.get_submodule("layers").children()]

    def initializer(self, name: str) -> Initializer:
        from runner.recipes.tts.layers import reset

        return reset

    def check_model(self, manifest: Manifest) -> Conflicts:
        yield from wrong_model(self, manifest, TTSModel, '"tts"')
        if isinstance(manifest.model, TTSModel) and manifest.model.speaker is None:
            for key in ("drop_speaker", "speaker_weight"):
                if getattr(self, key):
                    yield key, "would do nothing, since there is no [model.speaker] table."

    def check_span(self, manifest: Manifest) -> Conflicts:
        if self.span_min > self.span_max:
            yield "span_min", f"found {self.span_min}; expected at most span_max, {self.span_max}."

    def check_dropout(self, manifest: Manifest) -> Conflicts:
        if (total := self.drop_both + self.drop_text + self.drop_speaker) > 1 + 1e-9:
            yield "drop_text", f"drop_both, drop_text and drop_speaker add up to {total:g}; expected at most 1."
