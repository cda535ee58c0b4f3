"""`[model]` with type = "tts"."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from pydantic import Field

from runner.manifest.kinds import Column, Initializer, Join, MetricSpec, ModelSpec
from runner.manifest.rules import heads_conflict, stage_conflicts, suits_fp8
from runner.manifest.spec import Conflicts, Count, Depth, Spec, Trajectory
from runner.recipes.tts.encoder_specs import (
    CodecSpec,
    ModernBertText,
    PrecomputedCodec,
    SpeakerEncoderSpec,
    TextEncoderSpec,
    TransformersCodec,
)

if TYPE_CHECKING:
    import torch

    from runner.data.interfaces import Assets, RowEncoder
    from runner.data.pretrained import Pins
    from runner.manifest.schema import Manifest
    from runner.manifest.sources import SourceSpec
    from runner.parallel.sequence import SequenceGroup
    from runner.storage import Location
    from runner.train.weights.sources import Source

_FP8_SKIP = (
    *("input_proj", "context_proj", "span_proj", "valid_proj", "output_proj"),
    *("time_mlp.*", "speaker_film.*", "speaker_head.*"),
)
_FREE_BETWEEN_STAGES = (
    *("max_frames", "fp8_skip", "max_tokens", "griffin_lim_rounds", "per_speaker", "min_seconds", "layout"),
)
_BESIDE_THE_TEXT_ENCODER = ("text_norm.*", "time_mlp.*", "*_proj.*", "blocks.*", "output_norm.*", "speaker_*")
_MERGED_ROWS = Join(column="merged", key="key", separator="\N{HEAVY PLUS SIGN}", none="\N{CROSS MARK}")
"""As in Darya's data sets."""


class Speaker(Spec):
    encoder: SpeakerEncoderSpec = Field(default_factory=SpeakerEncoderSpec.of)
    film_width: Count = 1024


class TTSModel(ModelSpec):
    default_sampler = "tts_euler"
    export_formats = ("original",)
    buckets_by = ("length",)
    blocks_use_autocast = True

    width: Count
    blocks: Depth
    heads: Count
    mlp_width: Count
    time_features: Count = 512
    modulation_rank: Count = 256
    max_frames: Trajectory[Count] = 376
    """Longer rows are skipped and counted, never cropped."""
    text: TextEncoderSpec
    codec: CodecSpec = Field(default_factory=CodecSpec.of)
    speaker: Speaker | None = None
    """Adds the FiLM network and the speaker head."""
    fp8_skip: Trajectory[list[str]] = Field(default_factory=lambda: list(_FP8_SKIP))
    """Patterns of the layers that stay out of FP8."""

    def build(self) -> torch.nn.Module:
        from runner.recipes.tts.generator import Generator

        return Generator(self)

    def columns(self) -> dict[str, Column]:
        encoder = self.speaker.encoder if self.speaker else None
        files = [self.codec.reads, *([encoder.reads] if encoder else [])]
        columns = {role: Column("file_name", "audio") if role == "audio" else Column(role, "array") for role in files}
        if isinstance(self.codec, PrecomputedCodec):
            columns["latents"] = Column("latents", "array", join=_MERGED_ROWS)
        columns["text"] = Column("text")
        # Stage 1 reads the speaker's column only so that one `data.columns` serves both stages.
        columns["speaker"] = Column("speaker", required=bool(encoder and encoder.per_speaker), may_be_absent=True)
        return columns

    def row_encoder(self, data: SourceSpec, assets: Assets, device: torch.device) -> RowEncoder:
        from runner.recipes.tts.dataset import SpeechEncoder

        return SpeechEncoder(self, assets, device)

    def repeated_blocks(self, network: torch.nn.Module) -> list[torch.nn.Module]:
        return [*network.get_submodule("blocks").children(), *network.text_encoder.layers]  # type: ignore[union-attr,misc]

    def initializer(self) -> Initializer:
        from runner.recipes.tts.generator import initialize

        return initialize

    def largest_sample(self, data: SourceSpec) -> Any:
        import torch

        from runner.recipes.tts.dataset import Utterance

        speaker = torch.ones(self.speaker.encoder.size) if self.speaker else None
        tokens = torch.zeros(self.text.max_tokens, dtype=torch.long)
        return Utterance(torch.zeros(self.max_frames, self.codec.size), tokens, speaker)

    def sequence_conflict(self, size: int) -> str | None:
        return heads_conflict(self.heads, size)

    def split_sequence(self, network: Any, group: SequenceGroup) -> None:
        network.split_sequence(group)

    def converts_to_fp8(self, name: str, module: torch.nn.Module) -> bool:
        return suits_fp8(module) and not any(fnmatchcase(name, pattern) for pattern in self.fp8_skip)

    def pretrained_weights(self, pins: Pins) -> Source | None:
        if not (isinstance(self.text, ModernBertText) and self.text.pretrained):
            return None
        from runner.recipes.tts.pretrained_text import pretrained_text

        return pretrained_text(self.text, pins)

    @property
    def is_pretrained(self) -> bool:
        """At most the text encoder is, unless a subclass brings more."""
        return type(self).pretrained_weights is not TTSModel.pretrained_weights

    def added_to_pretrained(self) -> list[str]:
        return [*_BESIDE_THE_TEXT_ENCODER] if getattr(self.text, "pretrained", None) else []

    def imported(self, weights: Source, manifest: Manifest) -> Source:
        from runner.recipes.tts.darya import read_checkpoint

        return read_checkpoint(weights)

    def export(self, layout: str, weights: Source, manifest: Manifest, out: Location) -> None:
        from runner.recipes.tts.darya import write_checkpoint

        write_checkpoint(weights, self, out)

    def default_metrics(self) -> dict[str, MetricSpec]:
        return {"speech": MetricSpec.of("speech")} if self.codec.reads == "audio" else {}

    def conflicts_with_parent(self, parent: ModelSpec) -> Conflicts:
        conflicts = stage_conflicts(self, parent, (*_FREE_BETWEEN_STAGES, "speaker"))
        # A size that one stage leaves to the codec's config may be stated in the other.
        codecs = (self.codec, getattr(parent, "codec", None))
        from_config = any(isinstance(codec, TransformersCodec) and codec.dim is None for codec in codecs)
        yield from (conflict for conflict in conflicts if not (from_config and conflict[0] == "codec.dim"))

    def check_heads(self, manifest: Manifest) -> Conflicts:
        if self.heads % 2 or self.width % (2 * self.heads):
            message = f"found {self.heads}; expected an even count that splits model.width = {self.width}"
            yield "heads", f"{message} into heads of an even size."

    def check_time_features(self, manifest: Manifest) -> Conflicts:
        if self.time_features % 2:
            yield "time_features", f"found {self.time_features}; expected an even number."
