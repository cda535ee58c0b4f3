"""Pretrained codecs and speaker encoders. Weights are loaded on first use, so a fully cached run never loads them."""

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

_MAX_BATCH_SECONDS, _MIN_LENGTH_RATIO = 120, 0.7
_MIN_FRAMES_TO_PAD = 8
"""Clips with fewer latent frames are never padded.

EnCodec reflection-pads the start of a clip, and in a shorter clip that reflection would include our padding.
"""


def _load(class_name: str, spec: Pretrained, revision: str | None) -> Any:
    import transformers

    return PretrainedFolder(spec.pretrained, revision).load(getattr(transformers, class_name))


def _load_model(class_name: str, spec: Pretrained, revision: str | None, device: torch.device) -> Any:
    import transformers

    folder = PretrainedFolder(spec.pretrained, revision)
    training_only_weights = ("masked_spec_embed", "objective.weight")
    return folder.load_model(getattr(transformers, class_name), device, training_only_weights, dtype=torch.float32)


def _require_size(found: int, configured: int, key: str, spec: Pretrained) -> None:
    if found != configured:
        raise UserError(f"{key} is {configured}, but {spec.pretrained} gives {found} values. Set it to {found}.")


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
    """Return the size of a latent frame, as the codec's config gives it."""
    return _latent_size(_codec_config(source, revision))


class NeuralCodec:
    """EnCodec, DAC or Mimi from transformers. The latents are the quantized vectors, not their codebook indices."""

    def __init__(self, spec: TransformersCodec, revisions: PinnedRevisions, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._revision = revisions.pin(spec.pretrained, spec.revision, "config.json")
        config = self._config = _codec_config(spec.pretrained, self._revision)
        if config.model_type == "encodec" and (config.normalize or config.chunk_length_s or config.audio_channels > 1):
            raise UserError(
                f"{spec.pretrained} encodes stereo, normalized or chunked audio. "
                "Use a mono EnCodec, such as the 24 kHz one."
            )
        self._hop = config.frame_size if config.model_type == "mimi" else config.hop_length
        self.frame_rate, self.channels = config.sampling_rate / self._hop, spec.dim or _latent_size(config)

    @cached_property
    def _model(self) -> Any:
        return _load_model("AutoModel", self._spec, self._revision, self._device)

    def encode(self, clip: AudioClip) -> Tensor:
        return self._encode_waveforms([self._waveform(clip)])[0]

    def encode_batch(self, clips: Sequence[AudioClip]) -> list[Tensor]:
        """Encode clips in batches, such that no clip's latents depend on the other clips.

        A causal codec ignores trailing padding, so clips of similar length are padded and batched together. For other
        codecs, only clips of equal length share a batch.
        """
        # A subclass that replaces `encode` must not be bypassed.
        if type(self).encode is not NeuralCodec.encode:
            return [self.encode(clip) for clip in clips]
        waveforms, latents = [self._waveform(clip) for clip in clips], dict[int, Tensor]()
        order = sorted(range(len(waveforms)), key=lambda i: -len(waveforms[i]))
        is_causal = getattr(self._config, "use_causal_conv", False)
        while order:
            longest = len(waveforms[order[0]])
            shortest = (
                min(longest, max(_MIN_FRAMES_TO_PAD * self._hop, _MIN_LENGTH_RATIO * longest)) if is_causal else longest
            )
            batch = [i for i in order if len(waveforms[i]) >= shortest]
            batch = batch[: max(1, _MAX_BATCH_SECONDS * self._config.sampling_rate // longest)]
            latents |= zip(batch, self._encode_waveforms([waveforms[i] for i in batch]), strict=True)
            order = order[len(batch) :]
        return [latents[i] for i in range(len(waveforms))]

    def _waveform(self, clip: AudioClip) -> Tensor:
        waveform = clip.audio.at(self._config.sampling_rate)
        return F.pad(waveform, (0, -len(waveform) % self._hop if len(waveform) else self._hop))

    def _encode_waveforms(self, waveforms: list[Tensor]) -> list[Tensor]:
        model, waveform = self._model, pad_sequence(waveforms, batch_first=True).to(self._device)[:, None]
        if self._config.model_type == "encodec":
            codes = model.encode(waveform, bandwidth=max(self._config.target_bandwidths)).audio_codes
            latents = model.quantizer.decode(codes[0].transpose(0, 1))
        elif self._config.model_type == "mimi":
            latents = model.quantizer.decode(model.encode(waveform).audio_codes)
        else:
            latents = model.encode(waveform).quantized_representation
        _require_size(latents.shape[1], self.channels, "model.codec.dim", self._spec)
        padding = [(waveform.shape[-1] - len(unpadded)) // self._hop for unpadded in waveforms]
        return [frames[: len(frames) - extra] for frames, extra in zip(latents.mT.cpu(), padding, strict=True)]

    def decode(self, latents: Tensor) -> GeneratedOutput:
        model, x = self._model, latents.T[None].to(self._device)
        with torch.autocast(self._device.type, enabled=False):
            # In older versions of transformers, these two stages of Mimi lie outside its `decoder`.
            if "decoder_transformer" in dict(model.named_children()):
                x = model.decoder_transformer(model.upsample(x).mT)[0].mT
            decoded = model.decoder(x)
        waveform = decoded if isinstance(decoded, Tensor) else decoded.audio_values
        return GeneratedOutput(".wav", Audio(waveform.flatten().nan_to_num().cpu(), self._config.sampling_rate).wav())


class _PretrainedSpeakerEncoder:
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
        embedding = self._embed(clip.audio).flatten().cpu()
        _require_size(len(embedding), self._spec.dim, "model.speaker.encoder.dim", self._spec)
        if not embedding.isfinite().all():
            raise _too_short(clip.audio)
        return embedding


def _too_short(audio: Audio) -> Unreadable:
    return Unreadable(f"at {audio.seconds:.2f} s is too short for the speaker encoder: raise its min_seconds")


class XVectorEncoder(_PretrainedSpeakerEncoder):
    """Computes speaker embeddings with a transformers x-vector model."""

    @cached_property
    def _extractor_and_model(self) -> tuple[Any, Any]:
        model = _load_model("AutoModelForAudioXVector", self._spec, self._revision, self._device)
        return _load("AutoFeatureExtractor", self._spec, self._revision), model

    def _embed(self, audio: Audio) -> Tensor:
        extractor, model = self._extractor_and_model
        sample_rate = extractor.sampling_rate
        inputs = extractor(audio.at(sample_rate).numpy(), sampling_rate=sample_rate, return_tensors="pt").to(
            self._device
        )
        try:
            return model(**inputs).embeddings
        except RuntimeError as error:
            if "ernel size" in str(error):
                raise _too_short(audio) from error
            raise


class TitaNetEncoder(_PretrainedSpeakerEncoder):
    """Computes speaker embeddings with a NeMo speaker model."""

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
        waveform = audio.at(self._model.cfg.preprocessor.sample_rate).to(self._device)[None]
        length = torch.tensor([waveform.shape[1]], device=self._device)
        return self._model(input_signal=waveform, input_signal_length=length)[1]
