"""`[sample]` with type = "tts_euler". Its own keys are what `runner sample --input` sets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from runner.manifest.kinds import SamplerSpec
from runner.manifest.rules import wrong_model
from runner.manifest.spec import Conflicts, Formerly, NonNegative, Positive, Uri
from runner.recipes.tts.model_spec import TTSModel
from runner.recipes.tts.objective_spec import FlowObjective, tts_model

if TYPE_CHECKING:
    import torch

    from runner.data.interfaces import Assets
    from runner.manifest.schema import Manifest
    from runner.train.interfaces import Sampler


class EulerSampler(SamplerSpec):
    steps: Annotated[int, Field(ge=1, le=10_000)] = 32
    shift: Annotated[Positive, Formerly(1.0)] = 1.0
    """Above 1, the steps are shorter near the noise and longer near the data."""
    temperature: Annotated[Positive, Formerly(1.0)] = 1.0
    """Scales the initial noise. Below 1, speech varies less."""
    guidance: NonNegative = 2.0
    speaker_guidance: NonNegative | None = None
    seconds: Positive | None = None
    """The length of the new speech. By default it follows the audio prompt's speaking rate, or the training set's."""
    min_seconds: Annotated[NonNegative, Formerly(0.0)] = 1.0
    """The floor of that estimate, for each segment. It is at most the longest training clip."""
    pause: Annotated[float, Field(ge=0, le=60), Formerly(0.2)] = 0.2
    """Seconds of silence between the segments of a long text."""
    speaker: str | None = None
    """A name from the data's speaker column."""
    voice: Uri | None = None
    """A file to take the speaker vector from, in place of a name."""
    audio: Uri | None = None
    """A clip to continue."""
    audio_text: str | None = None
    """What that clip says."""
    trim_prompt: Annotated[bool, Formerly(False)] = False
    """Leave that clip out of the sample."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.tts.sampler import Speech

        return Speech(self, tts_model(manifest), assets, device)

    def check_model(self, manifest: Manifest) -> Conflicts:
        yield from wrong_model(self, manifest, TTSModel, '"tts"')
        if isinstance(manifest.model, TTSModel) and manifest.model.speaker is None:
            for key in ("speaker", "voice", "speaker_guidance"):
                if getattr(self, key) is not None:
                    yield key, "would do nothing: this model has no [model.speaker] table, as in stage 1."

    def check_voice(self, manifest: Manifest) -> Conflicts:
        if self.speaker is not None and self.voice is not None:
            yield "voice", f'speaker is set too ("{self.speaker}"). Give one; --input speaker= clears it.'

    def check_audio(self, manifest: Manifest) -> Conflicts:
        if (self.audio is None) != (self.audio_text is None):
            yield "audio_text" if self.audio else "audio", "is missing. An audio prompt needs audio and audio_text."
        elif self.trim_prompt and self.audio is None:
            yield "trim_prompt", "would do nothing without an audio prompt."

    def check_speaker_guidance(self, manifest: Manifest) -> Conflicts:
        objective = manifest.objective
        if self.speaker_guidance is not None and isinstance(objective, FlowObjective) and not objective.drop_speaker:
            yield "speaker_guidance", "needs a model that was trained with objective.drop_speaker above 0."
