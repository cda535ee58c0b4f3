"""`[eval.metrics.NAME]` with type = "speech"."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.manifest.kinds import MetricSpec
from runner.manifest.rules import model_of, wrong_model
from runner.manifest.spec import Conflicts, NameOrUri
from runner.recipes.tts.model_spec import TTSModel

if TYPE_CHECKING:
    import torch

    from runner.data.interfaces import Assets
    from runner.manifest.schema import Manifest
    from runner.train.interfaces import SampleMetric


def compares_speakers(model: TTSModel) -> bool:
    return model.speaker is not None and model.speaker.encoder.reads == "audio"


class SpeechMetricSpec(MetricSpec):
    """Whisper's word error rate, and speaker similarity where the model has a speaker encoder."""

    pretrained: NameOrUri = "openai/whisper-base"
    """A Whisper model: a hub name or a local folder."""
    revision: str | None = None
    language: str = "en"
    """Whisper's code or name for the language of the data."""

    def names(self, manifest: Manifest) -> tuple[str, ...]:
        has_speakers = isinstance(manifest.model, TTSModel) and compares_speakers(manifest.model)
        return ("wer", "wer_real", "wer_codec", *("speaker_similarity", "speaker_similarity_codec") * has_speakers)

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> SampleMetric:
        from runner.recipes.tts.metric import SpeechMetric

        return SpeechMetric(self, model_of(manifest, TTSModel), assets, device)

    def check_model(self, manifest: Manifest) -> Conflicts:
        yield from wrong_model(self, manifest, TTSModel, '"tts"')
        if isinstance(manifest.model, TTSModel) and manifest.model.codec.reads != "audio":
            yield "type", f'"{self.type}" needs audio, but a "{manifest.model.codec.type}" codec cannot decode any.'

    def check_best(self, manifest: Manifest) -> Conflicts:
        best, direction = manifest.checkpoint.best, manifest.checkpoint.best_is
        right = {"wer": "lowest", "speaker_similarity": "highest"}
        if best is None or best not in self.names(manifest):
            return
        if best not in right:
            yield "/checkpoint.best", f'"{best}" is the same at every step. Use "{best.rpartition("_")[0]}".'
        elif direction != right[best]:
            yield "/checkpoint.best_is", f'the {direction} "{best}" is the worst. Set it to "{right[best]}".'
