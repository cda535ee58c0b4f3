"""Guided Euler sampling, with an optional audio prompt to continue. Long text is spoken segment by segment."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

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
from runner.recipes.tts.encoders.base import AudioClip, sample_file
from runner.recipes.tts.flow import toward_noise
from runner.recipes.tts.model import Conditioning
from runner.recipes.tts.segments import split_text
from runner.recipes.tts.stats import Scale
from runner.recipes.tts.tokens import normalized

T = TypeVar("T")


def guidance_branches(guidance: float, speaker_guidance: float | None) -> list[tuple[bool, bool, float]]:
    """(with text, with speaker, weight) of each prediction in the guided velocity.

    v = v_full + g·(v_full - v_null), or with speaker guidance v_full + g·(v_text - v_null) + g_s·(v_full - v_text).
    """
    if speaker_guidance is None:
        branches = [(True, True, 1 + guidance), (False, False, -guidance)]
    else:
        on_text = guidance - speaker_guidance
        branches = [(True, True, 1 + speaker_guidance), (True, False, on_text), (False, False, -guidance)]
    return [branch for branch in branches if branch[2]]


def integrate(
    generator: Any, noise: Tensor, prompt: Tensor, tokens: Tensor, speaker: Tensor | None, spec: EulerSampler
) -> Tensor:
    """From noise [T, D] to latents [T, D] whose first frames are the prompt [P, D]. P may be 0."""
    branches = guidance_branches(spec.guidance, spec.speaker_guidance)
    with_text, with_speaker, weights = (torch.tensor(c, device=noise.device) for c in zip(*branches, strict=True))
    rows, frames = len(branches), len(noise)
    mask = torch.ones_like(tokens[None], dtype=torch.bool)
    text = generator.encode_text(tokens[None], mask).expand(rows, -1, -1)
    given = Conditioning(text, mask & with_text[:, None], None if speaker is None else speaker * with_speaker[:, None])
    context = F.pad(prompt, (0, 0, 0, frames - len(prompt)))
    span = torch.arange(frames, device=noise.device) >= len(prompt)
    spans, contexts = span.expand(rows, -1), context.expand(rows, -1, -1)

    x = noise = spec.temperature * noise
    for t, following in pairwise(toward_noise(step / spec.steps, spec.shift) for step in range(spec.steps + 1)):
        # Training shows the frames outside the span noised like the others, so they stay on their path here.
        x = torch.where(span[:, None], x, noise.lerp(context, t))
        times = noise.new_full((rows,), t)
        velocity, _ = generator(x.expand(rows, -1, -1), contexts, times, spans, torch.ones_like(spans), given)
        x = x + (weights[:, None, None] * velocity).sum(0) * (following - t)
    return torch.where(span[:, None], x, context)


class Segment(NamedTuple):
    """What is generated in one pass."""

    tokens: list[int]
    """With those of the audio prompt's text."""
    frames: int
    """Without those of the audio prompt."""


class Speech(Sampler):
    def __init__(self, spec: EulerSampler, model: TTSModel, assets: Assets, device: torch.device) -> None:
        self._spec, self._model, self._assets, self._device = spec, model, assets, device
        self._encoder = SpeechDataModule(model, assets, device)
        self._require_scales()
        self._scale, self._lengths = Scale(assets.get("latent_scale")), assets.get("lengths", {})
        self._prompt = torch.zeros(0, model.codec.size)
        if spec.audio:
            self._prompt = self._scale.apply(self._encode(spec.audio, self._encoder.latents.codec.encode))
        elif not (self._lengths or spec.seconds):
            raise UserError(
                "These weights come with no statistics of their training data, so the duration is unknown. "
                "Set the input seconds, or give an audio prompt with the inputs audio and audio_text."
            )
        self._speaker_name: str | None = None
        self._speaker, self._speaker_note = self._choose_speaker()

    def with_cached(self, cached: RowSpeaker) -> Speech:
        """A sampler with a row's speaker. One that is known by name is taken as training had it."""
        other, speaker = copy.copy(self), self._model.speaker
        if speaker and speaker.encoder.per_speaker and cached.name in self._assets["speakers"]:
            other._speaker, other._speaker_note = other._named_speaker(cached.name)
        elif speaker:
            other._speaker, other._speaker_name, other._speaker_note = cached.vector, cached.name, "voice of the row"
        return other

    def check(self, prompt: str) -> None:
        self._plan(prompt)

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        segments, context = self._plan(prompt), self._prompt.to(self._device)
        speaker = None if self._speaker is None else self._speaker.to(self._device)
        parts = []
        for number, (tokens, frames) in enumerate(segments):
            noise = normal((len(context) + frames, self._model.codec.size), noise_key, *([number] if number else []))
            ids = torch.tensor(tokens, device=self._device)
            latents = integrate(network, noise.to(self._device), context, ids, speaker, self._spec)
            parts.append(self._scale.undo(latents.cpu()))
        return self._joined(parts)._replace(note=self._note(segments))

    def _joined(self, parts: list[Tensor]) -> GeneratedOutput:
        """Each part begins with the audio prompt. The decoder hears it, so that the speech starts without a click."""
        codec, prompt = self._encoder.latents.codec, len(self._prompt)
        skipped = [prompt * (number > 0 or self._spec.trim_prompt) for number in range(len(parts))]
        if skipped == [0]:
            return codec.decode(parts[0])
        if self._model.codec.reads != "audio":
            return codec.decode(torch.cat([part[skip:] for part, skip in zip(parts, skipped, strict=True)]))
        waves = []
        for part, skip in zip(parts, skipped, strict=True):
            audio = read_audio(sample_file(codec.decode(part)), math.inf, "")
            pause = torch.zeros(round(self._spec.pause * audio.rate))
            waves += [pause, audio.samples[round(skip / codec.frame_rate * audio.rate) :]]
        return GeneratedOutput(".wav", Audio(torch.cat(waves[1:]), audio.rate).wav())

    def _note(self, segments: list[Segment]) -> str:
        notes = [self._speaker_note, f"{len(segments)} segments" if len(segments) > 1 else ""]
        frames = len(self._prompt) + max(segment.frames for segment in segments)
        if frames > (longest := self._lengths.get("longest", frames)):
            notes.append(f"{self._seconds(frames)} in one pass, where training had up to {self._seconds(longest)}")
        return "; ".join(filter(None, notes))

    def _plan(self, prompt: str) -> list[Segment]:
        spec, model = self._spec, self._model
        if not (prompt := normalized(prompt)):
            raise UserError("A prompt is empty.")
        # With `seconds`, each segment gets its share of the tokens.
        stated = spec.seconds and spec.seconds * self._encoder.latents.codec.frame_rate
        per_token = stated and stated / self._count(prompt)

        def frames(text: str) -> float:
            return per_token * self._count(text) if per_token else self._estimate(text)

        def fits(text: str, most: int) -> bool:
            return len(self._prompt) + frames(text) <= most + 0.5 and len(self._tokens(text)) <= model.text.max_tokens

        usual = min(model.max_frames, self._lengths.get("longest", model.max_frames))
        texts = split_text(prompt, partial(fits, most=usual), partial(fits, most=model.max_frames))
        if stated:
            per_token = stated / sum(map(self._count, texts))
        for text in texts:
            if not fits(text, model.max_frames):
                raise self._too_long(text, frames(text))
        return [Segment(self._tokens(text), max(1, round(frames(text)))) for text in texts]

    def _estimate(self, text: str) -> float:
        """The frames that a text takes: at the audio prompt's speaking rate, or else at the training data's."""
        lengths = self._lengths
        if self._spec.audio_text is not None:
            per_token = len(self._prompt) / self._count(self._spec.audio_text)
        elif text in lengths["by_text"]:
            return lengths["by_text"][text]
        else:
            per_token = lengths.get("by_speaker", {}).get(self._speaker_name, lengths["per_token"])
        floor = self._spec.min_seconds * self._encoder.latents.codec.frame_rate
        room = self._model.max_frames - len(self._prompt)
        return max(per_token * self._count(text), min(floor, lengths.get("longest", floor), room))

    def _count(self, text: str) -> int:
        return len(self._encoder.tokens.tokenize(text))

    def _tokens(self, text: str) -> list[int]:
        return self._encoder.tokens.tokenize(f"{self._spec.audio_text or ''} {text}")

    def _seconds(self, frames: float) -> str:
        return f"{frames / self._encoder.latents.codec.frame_rate:.1f} s"

    def _too_long(self, text: str, frames: float) -> UserError:
        model, spec = self._model, self._spec
        what = f'"{text[:40]}"{" with the audio prompt" if spec.audio else ""}'
        remedy = "Use a shorter audio prompt." if spec.audio else "Put spaces or punctuation where it may be split."
        if (tokens := len(self._tokens(text))) > model.text.max_tokens:
            return UserError(
                f"{what} has {tokens} tokens, but model.text.max_tokens = {model.text.max_tokens}. {remedy}"
            )
        return UserError(
            f"{what} would last {self._seconds(len(self._prompt) + frames)}, but model.max_frames = {model.max_frames} "
            f"allows {self._seconds(model.max_frames)}. {'Lower the input seconds.' if spec.seconds else remedy}"
        )

    def _require_scales(self) -> None:
        """Another tool's weights come without the statistics that a run learns from its data."""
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
        spec, encoder = self._spec, self._encoder.voice
        if encoder is None or self._model.speaker is None:
            return None, ""
        same_file = self._model.speaker.encoder.reads == self._model.codec.reads
        if voice := spec.voice or (spec.audio if spec.speaker is None and same_file else None):
            vector = self._encode(voice, encoder.encoder.encode)
            if vector is None:
                raise UserError(f"{voice} gives no speaker vector: it is shorter than the encoder's min_seconds.")
            return Scale(self._assets.get("vector_scale")).apply(vector), f"voice of {Location.of(voice).name}"
        speakers = self._assets.get("speakers", {})
        if spec.speaker is None and not speakers:
            return torch.zeros(self._model.speaker.encoder.size), "no speaker"
        return self._named_speaker(normalized(spec.speaker or next(iter(speakers))))

    def _named_speaker(self, name: str) -> tuple[Tensor, str]:
        if name not in (speakers := self._assets.get("speakers", {})):
            raise UserError(f'The training data has no speaker "{name}". {suggest(name, speakers)}')
        self._speaker_name = name
        return torch.tensor(speakers[name]), f"speaker {name}"

    def _encode(self, uri: str, encode: Callable[[AudioClip], T]) -> T:
        file = Location.of(uri)
        if not file.exists():
            raise UserError(f"{file} does not exist.")
        try:
            with torch.no_grad():
                return encode(self._encoder.latents.clip(file))
        except Unreadable as reason:
            raise UserError(f"{file} {reason}.") from reason
        except Skipped as reason:
            raise UserError(f"{file} is {reason}.") from reason
