"""Euler sampling with classifier-free guidance, optionally continuing an audio prompt.

Long text is split into segments, which are generated one at a time and concatenated.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.diffusion import flow_matching
from runner.plugin import (
    Assets,
    Audio,
    GeneratedOutput,
    Location,
    Sampler,
    Skipped,
    Unreadable,
    UserError,
    normal,
    read_audio,
    suggest,
)
from runner.recipes.tts.config import EulerSampler, TTSModel
from runner.recipes.tts.data import RowSpeaker, SpeechDataModule
from runner.recipes.tts.encoders.base import AudioClip, output_as_file
from runner.recipes.tts.model import Conditioning
from runner.recipes.tts.segments import split_text
from runner.recipes.tts.stats import Standardizer
from runner.recipes.tts.tokens import normalize_text

T = TypeVar("T")


def guidance_branches(guidance: float, speaker_guidance: float | None) -> list[tuple[bool, bool, float]]:
    """Return (uses text, uses speaker, weight) for each forward pass that the guided velocity sums.

    With guidance g, v = v_full + g·(v_full - v_null).
    With speaker guidance g_s as well, v = v_full + g·(v_text - v_null) + g_s·(v_full - v_text).
    Passes with a weight of 0 are left out.
    """
    if speaker_guidance is None:
        branches = [(True, True, 1 + guidance), (False, False, -guidance)]
    else:
        text_only_weight = guidance - speaker_guidance
        branches = [(True, True, 1 + speaker_guidance), (True, False, text_only_weight), (False, False, -guidance)]
    return [branch for branch in branches if branch[2]]


def integrate(
    generator: Any, noise: Tensor, prompt: Tensor, tokens: Tensor, speaker: Tensor | None, spec: EulerSampler
) -> Tensor:
    """Integrate from noise [T, D] to latents [T, D] whose first frames are the audio prompt [P, D]. P may be 0."""
    branches = guidance_branches(spec.guidance, spec.speaker_guidance)
    with_text, with_speaker, weights = (torch.tensor(c, device=noise.device) for c in zip(*branches, strict=True))
    batch_size, frames = len(branches), len(noise)
    mask = torch.ones_like(tokens[None], dtype=torch.bool)
    text = generator.encode_text(tokens[None], mask).expand(batch_size, -1, -1)
    speakers = None if speaker is None else speaker * with_speaker[:, None]
    conditioning = Conditioning(text, mask & with_text[:, None], speakers)
    context = F.pad(prompt, (0, 0, 0, frames - len(prompt)))
    span = torch.arange(frames, device=noise.device) >= len(prompt)
    spans, contexts = span.expand(batch_size, -1), context.expand(batch_size, -1, -1)
    valid = torch.ones_like(spans)
    noise = spec.temperature * noise

    def keep_prompt_on_path(x: Tensor, t: float) -> Tensor:
        # In training the frames outside the span are noised like the rest, so the prompt is noised to time t too.
        return torch.where(span[:, None], x, noise.lerp(context, t))

    def guided_velocity(x: Tensor, t: float) -> Tensor:
        times = noise.new_full((batch_size,), t)
        velocity, _ = generator(x.expand(batch_size, -1, -1), contexts, times, spans, valid, conditioning)
        return (weights[:, None, None] * velocity).sum(0)

    schedule = flow_matching.t_schedule(spec.steps, spec.shift)
    x = flow_matching.euler_integrate(guided_velocity, noise, schedule, keep_prompt_on_path)
    return torch.where(span[:, None], x, context)


class Segment(NamedTuple):
    """A part of the text that is generated in one pass."""

    tokens: list[int]
    """The token ids, including those of the audio prompt's transcript."""
    frames: int
    """The number of frames to generate, not counting the audio prompt's."""


class TTSSampler(Sampler):
    """Generates speech for a text: chooses the speaker, estimates the duration, integrates and decodes."""

    def __init__(self, spec: EulerSampler, model: TTSModel, assets: Assets, device: torch.device) -> None:
        self._spec, self._model, self._assets, self._device = spec, model, assets, device
        self._data_module = SpeechDataModule(model, assets, device)
        self._codec = self._data_module.latents.codec
        self._require_statistics()
        self._latent_standardizer, self._lengths = Standardizer(assets.get("latent_scale")), assets.get("lengths", {})
        self._prompt_latents = torch.zeros(0, model.codec.size)
        if spec.audio:
            self._prompt_latents = self._latent_standardizer.normalize(
                self._encode_file(spec.audio, self._codec.encode)
            )
        elif not (self._lengths or spec.seconds):
            raise UserError(
                "These weights come with no statistics of their training data, so the duration is unknown. "
                "Set the input seconds, or give an audio prompt with the inputs audio and audio_text."
            )
        self._speaker_name: str | None = None
        self._speaker, self._speaker_note = self._choose_speaker()

    def with_cached(self, cached: RowSpeaker) -> TTSSampler:
        """Return a copy that uses a held-out row's speaker.

        With `per_speaker`, a speaker who is named in the assets gets the same mean embedding as in training.
        """
        other, speaker = copy.copy(self), self._model.speaker
        if speaker and speaker.encoder.per_speaker and cached.name in self._assets["speakers"]:
            other._speaker, other._speaker_note = other._named_speaker(cached.name)
        elif speaker:
            other._speaker, other._speaker_name, other._speaker_note = cached.embedding, cached.name, "voice of the row"
        return other

    def check(self, prompt: str) -> None:
        self._plan_segments(prompt)

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        segments, context = self._plan_segments(prompt), self._prompt_latents.to(self._device)
        speaker = None if self._speaker is None else self._speaker.to(self._device)
        parts = []
        for index, (tokens, frames) in enumerate(segments):
            noise = normal((len(context) + frames, self._model.codec.size), noise_key, *([index] if index else []))
            ids = torch.tensor(tokens, device=self._device)
            latents = integrate(network, noise.to(self._device), context, ids, speaker, self._spec)
            parts.append(self._latent_standardizer.denormalize(latents.cpu()))
        return self._decode(parts)._replace(note=self._note(segments))

    def _decode(self, parts: list[Tensor]) -> GeneratedOutput:
        """Decode the segments' latents and concatenate them into one output.

        Each segment starts with the audio prompt. It is cut off only after decoding, which avoids a click where the new
        speech begins.
        """
        codec, prompt_frames = self._codec, len(self._prompt_latents)
        skipped = [prompt_frames * (index > 0 or self._spec.trim_prompt) for index in range(len(parts))]
        if skipped == [0]:
            return codec.decode(parts[0])
        if self._model.codec.reads != "audio":
            return codec.decode(torch.cat([part[skip:] for part, skip in zip(parts, skipped, strict=True)]))
        waveforms = []
        for part, skip in zip(parts, skipped, strict=True):
            audio = read_audio(output_as_file(codec.decode(part)), math.inf, "")
            pause = torch.zeros(round(self._spec.pause * audio.rate))
            waveforms += [pause, audio.samples[round(skip / codec.frame_rate * audio.rate) :]]
        return GeneratedOutput(".wav", Audio(torch.cat(waveforms[1:]), audio.rate).wav())

    def _note(self, segments: list[Segment]) -> str:
        notes = [self._speaker_note, f"{len(segments)} segments" if len(segments) > 1 else ""]
        frames = len(self._prompt_latents) + max(segment.frames for segment in segments)
        if frames > (longest := self._lengths.get("longest", frames)):
            notes.append(f"{self._seconds(frames)} in one pass, where training had up to {self._seconds(longest)}")
        return "; ".join(filter(None, notes))

    def _plan_segments(self, prompt: str) -> list[Segment]:
        """Split the text into segments that fit the model, and choose the duration of each."""
        spec, model = self._spec, self._model
        if not (prompt := normalize_text(prompt)):
            raise UserError("A prompt is empty.")
        # If `seconds` is set, it is divided among the segments in proportion to their token counts.
        requested_frames = spec.seconds and spec.seconds * self._codec.frame_rate
        per_token = requested_frames and requested_frames / self._token_count(prompt)

        def frames(text: str) -> float:
            return per_token * self._token_count(text) if per_token else self._estimate_frames(text)

        def fits(text: str, max_frames: int) -> bool:
            total_frames = len(self._prompt_latents) + frames(text)
            return total_frames <= max_frames + 0.5 and len(self._tokens(text)) <= model.text.max_tokens

        preferred_frames = min(model.max_frames, self._lengths.get("longest", model.max_frames))
        texts = split_text(
            prompt, partial(fits, max_frames=preferred_frames), partial(fits, max_frames=model.max_frames)
        )
        if requested_frames:
            per_token = requested_frames / sum(map(self._token_count, texts))
        for text in texts:
            if not fits(text, model.max_frames):
                raise self._too_long_error(text, frames(text))
        return [Segment(self._tokens(text), max(1, round(frames(text)))) for text in texts]

    def _estimate_frames(self, text: str) -> float:
        """Estimate a text's duration in frames, from the audio prompt's speaking rate or else the training data's."""
        lengths = self._lengths
        if self._spec.audio_text is not None:
            per_token = len(self._prompt_latents) / self._token_count(self._spec.audio_text)
        elif text in lengths["by_text"]:
            return lengths["by_text"][text]
        else:
            per_token = lengths.get("by_speaker", {}).get(self._speaker_name, lengths["per_token"])
        min_frames = self._spec.min_seconds * self._codec.frame_rate
        available_frames = self._model.max_frames - len(self._prompt_latents)
        min_frames = min(min_frames, lengths.get("longest", min_frames), available_frames)
        return max(per_token * self._token_count(text), min_frames)

    def _token_count(self, text: str) -> int:
        return len(self._data_module.tokens.tokenize(text))

    def _tokens(self, text: str) -> list[int]:
        return self._data_module.tokens.tokenize(f"{self._spec.audio_text or ''} {text}")

    def _seconds(self, frames: float) -> str:
        return f"{frames / self._codec.frame_rate:.1f} s"

    def _too_long_error(self, text: str, frames: float) -> UserError:
        model, spec = self._model, self._spec
        subject = f'"{text[:40]}"{" with the audio prompt" if spec.audio else ""}'
        remedy = "Use a shorter audio prompt." if spec.audio else "Add spaces or punctuation so that it can be split."
        if (tokens := len(self._tokens(text))) > model.text.max_tokens:
            return UserError(
                f"{subject} has {tokens} tokens, but model.text.max_tokens = {model.text.max_tokens}. {remedy}"
            )
        duration = self._seconds(len(self._prompt_latents) + frames)
        return UserError(
            f"{subject} would last {duration}, but model.max_frames = {model.max_frames} "
            f"allows {self._seconds(model.max_frames)}. {'Lower the input seconds.' if spec.seconds else remedy}"
        )

    def _require_statistics(self) -> None:
        """Raise if standardization is on but its statistics are missing, as with weights from another tool."""
        speaker = self._model.speaker
        needed = {
            "latent_scale": ("codec", self._model.codec),
            "vector_scale": ("speaker.encoder", speaker and speaker.encoder),
        }
        for asset, (table, part) in needed.items():
            if part and part.standardize and asset not in self._assets:
                raise UserError(
                    f"model.{table}.standardize is true, but these weights come with no statistics to standardize by. "
                    "If they were trained without any, set it to false."
                )

    def _choose_speaker(self) -> tuple[Tensor | None, str]:
        """Return the speaker embedding that the sampler's inputs select, and a note that says where it comes from."""
        spec, speaker_embeddings = self._spec, self._data_module.speaker_embeddings
        if speaker_embeddings is None or self._model.speaker is None:
            return None, ""
        same_file = self._model.speaker.encoder.reads == self._model.codec.reads
        if voice := spec.voice or (spec.audio if spec.speaker is None and same_file else None):
            embedding = self._encode_file(voice, speaker_embeddings.encoder.encode)
            if embedding is None:
                raise UserError(f"{voice} gives no speaker embedding: it is shorter than the encoder's min_seconds.")
            standardizer = Standardizer(self._assets.get("vector_scale"))
            return standardizer.normalize(embedding), f"voice of {Location.of(voice).name}"
        speakers = self._assets.get("speakers", {})
        if spec.speaker is None and not speakers:
            return torch.zeros(self._model.speaker.encoder.size), "no speaker"
        return self._named_speaker(normalize_text(spec.speaker or next(iter(speakers))))

    def _named_speaker(self, name: str) -> tuple[Tensor, str]:
        if name not in (speakers := self._assets.get("speakers", {})):
            raise UserError(f'The training data has no speaker "{name}". {suggest(name, speakers)}')
        self._speaker_name = name
        return torch.tensor(speakers[name]), f"speaker {name}"

    def _encode_file(self, uri: str, encode: Callable[[AudioClip], T]) -> T:
        file = Location.of(uri)
        if not file.exists():
            raise UserError(f"{file} does not exist.")
        try:
            with torch.no_grad():
                return encode(self._data_module.latents.clip(file))
        except Unreadable as reason:
            raise UserError(f"{file} {reason}.") from reason
        except Skipped as reason:
            raise UserError(f"{file} is {reason}.") from reason
