"""Codecs and speaker encoders with published weights. Each loads them on first use, so a full cache needs none."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from runner.hub.revisions import fetch
from runner.plugin import Audio, GeneratedOutput, PinnedRevisions, PretrainedFolder, Unreadable, UserError
from runner.recipes.tts.encoders.base import AudioClip
from runner.recipes.tts.encoders.config import Pretrained, PretrainedSpeaker, TransformersCodec

_SECONDS_IN_A_BATCH, _LEAST_FILL = 120, 0.7
_FEWEST_PADDED = 8
"""Latent frames. EnCodec reflects a clip's start, and in a shorter clip that would reach the padding."""


def _load(loader: str, spec: Pretrained, revision: str | None) -> Any:
    import transformers

    return PretrainedFolder(spec.pretrained, revision).load(getattr(transformers, loader))


def _load_model(loader: str, spec: Pretrained, revision: str | None, device: torch.device) -> Any:
    import transformers

    folder, only_in_training = PretrainedFolder(spec.pretrained, revision), ("masked_spec_embed", "objective.weight")
    return folder.load_model(getattr(transformers, loader), device, only_in_training, dtype=torch.float32)


def _require_size(found: int, stated: int, key: str, spec: Pretrained) -> None:
    if found != stated:
        raise UserError(f"{key} is {stated}, but {spec.pretrained} gives {found} values. Set it to {found}.")


def _codec_config(source: str, revision: str | None) -> Any:
    from transformers import AutoConfig

    config = PretrainedFolder(source, revision).load(AutoConfig)
    if config.model_type not in ("encodec", "dac", "mimi"):
        raise UserError(f'{source} is a "{config.model_type}" model. The codec must be encodec, dac or mimi.')
    return config


def _latent_size(config: Any) -> int:
    return config.codebook_dim if config.model_type == "encodec" else config.hidden_size


@cache
def latent_size(source: str, revision: str | None) -> int:
    """The values in one of the codec's latent frames."""
    return _latent_size(_codec_config(source, revision))


class NeuralCodec:
    def __init__(self, spec: TransformersCodec, revisions: PinnedRevisions, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._revision = revisions.pin(spec.pretrained, spec.revision, "config.json")
        config = self._config = _codec_config(spec.pretrained, self._revision)
        if config.model_type == "encodec" and (config.normalize or config.chunk_length_s or config.audio_channels > 1):
            raise UserError(
                f"{spec.pretrained} codes stereo or scaled chunks. Use a mono EnCodec, such as the 24 kHz one."
            )
        self._hop = config.frame_size if config.model_type == "mimi" else config.hop_length
        self.frame_rate, self.channels = config.sampling_rate / self._hop, spec.dim or _latent_size(config)

    @cached_property
    def _model(self) -> Any:
        return _load_model("AutoModel", self._spec, self._revision, self._device)

    def encode(self, clip: AudioClip) -> Tensor:
        return self._encode_waves([self._wave(clip)])[0]

    def encode_batch(self, clips: Sequence[AudioClip]) -> list[Tensor]:
        """Clips of about one length are padded, where the codec is causal. Others go together only if equally long."""
        # A subclass that replaces `encode` must not be bypassed.
        if type(self).encode is not NeuralCodec.encode:
            return [self.encode(clip) for clip in clips]
        waves, found = [self._wave(clip) for clip in clips], dict[int, Tensor]()
        order = sorted(range(len(waves)), key=lambda number: -len(waves[number]))
        is_causal = getattr(self._config, "use_causal_conv", False)
        while order:
            longest = len(waves[order[0]])
            shortest = min(longest, max(_FEWEST_PADDED * self._hop, _LEAST_FILL * longest)) if is_causal else longest
            batch = [number for number in order if len(waves[number]) >= shortest]
            batch = batch[: max(1, _SECONDS_IN_A_BATCH * self._config.sampling_rate // longest)]
            found |= zip(batch, self._encode_waves([waves[number] for number in batch]), strict=True)
            order = order[len(batch) :]
        return [found[number] for number in range(len(waves))]

    def _wave(self, clip: AudioClip) -> Tensor:
        wave = clip.audio.at(self._config.sampling_rate)
        return F.pad(wave, (0, -len(wave) % self._hop if len(wave) else self._hop))

    def _encode_waves(self, waves: list[Tensor]) -> list[Tensor]:
        model, wave = self._model, pad_sequence(waves, batch_first=True).to(self._device)[:, None]
        if self._config.model_type == "encodec":
            codes = model.encode(wave, bandwidth=max(self._config.target_bandwidths)).audio_codes
            latents = model.quantizer.decode(codes[0].transpose(0, 1))
        elif self._config.model_type == "mimi":
            latents = model.quantizer.decode(model.encode(wave).audio_codes)
        else:
            latents = model.encode(wave).quantized_representation
        _require_size(latents.shape[1], self.channels, "model.codec.dim", self._spec)
        padding = [(wave.shape[-1] - len(own)) // self._hop for own in waves]
        return [own[: len(own) - extra] for own, extra in zip(latents.mT.cpu(), padding, strict=True)]

    def decode(self, latents: Tensor) -> GeneratedOutput:
        model, x = self._model, latents.T[None].to(self._device)
        with torch.autocast(self._device.type, enabled=False):
            # In older versions of transformers, these two stages of Mimi lie outside its `decoder`.
            if "decoder_transformer" in dict(model.named_children()):
                x = model.decoder_transformer(model.upsample(x).mT)[0].mT
            decoded = model.decoder(x)
        wave = decoded if isinstance(decoded, Tensor) else decoded.audio_values
        return GeneratedOutput(".wav", Audio(wave.flatten().nan_to_num().cpu(), self._config.sampling_rate).wav())


class _SpeakerModel:
    def __init__(self, spec: PretrainedSpeaker, revisions: PinnedRevisions, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._revision = revisions.pin(spec.pretrained, spec.revision, self._file())

    def _file(self) -> str:
        return "config.json"

    def _embed(self, audio: Audio) -> Tensor:
        raise NotImplementedError

    def encode(self, clip: AudioClip) -> Tensor | None:
        if clip.audio.seconds < self._spec.min_seconds:
            return None
        vector = self._embed(clip.audio).flatten().cpu()
        _require_size(len(vector), self._spec.dim, "model.speaker.encoder.dim", self._spec)
        if not vector.isfinite().all():
            raise _too_short(clip.audio)
        return vector


def _too_short(audio: Audio) -> Unreadable:
    return Unreadable(f"at {audio.seconds:.2f} s is too short for the speaker encoder: raise its min_seconds")


class XVectorEncoder(_SpeakerModel):
    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        model = _load_model("AutoModelForAudioXVector", self._spec, self._revision, self._device)
        return _load("AutoFeatureExtractor", self._spec, self._revision), model

    def _embed(self, audio: Audio) -> Tensor:
        extractor, model = self._parts
        rate = extractor.sampling_rate
        inputs = extractor(audio.at(rate).numpy(), sampling_rate=rate, return_tensors="pt").to(self._device)
        try:
            return model(**inputs).embeddings
        except RuntimeError as error:
            if "ernel size" in str(error):
                raise _too_short(audio) from error
            raise


class TitaNetEncoder(_SpeakerModel):
    def _file(self) -> str:
        return f"{self._spec.pretrained.rpartition('/')[2]}.nemo"

    @cached_property
    def _model(self) -> Any:
        try:
            from nemo.collections.asr.models import EncDecSpeakerLabelModel
        except (ImportError, AttributeError) as error:
            raise UserError(f"TitaNet needs NeMo and its torch: install the titanet extra. ({error})") from error
        file = fetch(self._spec.pretrained, self._revision, self._file())
        return EncDecSpeakerLabelModel.restore_from(str(file), map_location=self._device).eval().requires_grad_(False)

    def _embed(self, audio: Audio) -> Tensor:
        wave = audio.at(self._model.cfg.preprocessor.sample_rate).to(self._device)[None]
        length = torch.tensor([wave.shape[1]], device=self._device)
        return self._model(input_signal=wave, input_signal_length=length)[1]
